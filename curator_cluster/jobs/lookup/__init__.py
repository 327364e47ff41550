"""Finds the job that a user's name stands for, and that job's attempts on disk."""
