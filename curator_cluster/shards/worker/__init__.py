"""The code that runs on the workers. It travels by value, because the workers of another cluster may lack our package.

So these files import only each other, the standard library, and what Dask itself needs. fsspec finds a store's
library.
"""
