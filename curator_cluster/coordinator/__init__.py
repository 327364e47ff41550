"""The one owner of a job's state, on rank 0. Start reading at rules.py."""
