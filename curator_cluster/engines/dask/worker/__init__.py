"""Runs in each worker process."""
