"""Submitting a job file. It runs in the submitter's process, unless a file says otherwise."""
