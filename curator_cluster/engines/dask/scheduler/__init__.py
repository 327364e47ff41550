"""Runs in the scheduler's process, on rank 0."""
