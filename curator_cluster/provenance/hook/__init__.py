"""A folder for PYTHONPATH, so it holds only what every Python of a job may import."""
