"""The one owner of a job's state. It runs in rank 0's agent. Start reading at rules/job.py."""
