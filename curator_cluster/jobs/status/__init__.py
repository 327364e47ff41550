"""A job's status: `poll` asks its platform, `collect` adds its files and its rank 0, and `evaluate` decides."""
