"""`map_shards`: a function over files, in which a rerun does only what has changed. See docs/shards.md.

    call.py        checks the arguments, and takes the steps below in order
    fingerprint/   what the function is: its code, and the values that it holds
    listing.py     the inputs, as shards with the names of their outputs
    state.py       what earlier runs have recorded (record.py); migration.py reads the journal of release 0.2.0
    survey.py      what is in the folders now
    plan.py        from all of that, each shard's action and reason. It is pure
    collisions.py  refuses a plan that would replace a file which is not ours
    claims.py      keeps two live runs off one shard
    run.py         carries the plan out: dispatch/ gives shards to the workers, and publishing.py moves what they wrote
    work_folders.py  tries the stores before any work, and clears what ended runs have left there
    error_file.py  tells the job around the script why a call has raised
    folder.py      what an output folder holds, for `curator-cluster shards` and for the next call that reads it

All of that runs in the user's script, and reaches the data only through storage/. `worker/` runs on the workers.
"""
