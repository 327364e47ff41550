"""The code that runs on the workers. It travels by value, because the workers of another cluster may lack our package.

So these files import only each other, the standard library, and what Dask itself needs. fsspec finds a store's
library.

    batch.py, user_code.py, content.py    run shards on files; requests.py answers the script outside any task
    remote_batch.py, transfers.py         run shards whose inputs or outputs lie in a store
    transfer_server.py, copies.py         the process beside each worker that downloads and uploads
    store.py                              one store, with libraries.py, s3_pages.py, stamps.py and store_errors.py

The script uses the last group too, and locations.py.
"""
