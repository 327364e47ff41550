"""Stands in for dask-cuDF, which cannot run without a GPU: pandas, with the two methods of cuDF's that we call."""

import hashlib

import dask.dataframe as dd
import pandas as pd
from pandas.core.strings.accessor import StringMethods

read_json = dd.read_json
StringMethods.token_count = lambda self: self.split().str.len()
pd.Series.hash_values = lambda self, method: self.map(lambda one: hashlib.new(method, one.encode()).hexdigest())
