"""From the name that a user gives to the job that it stands for, and that job's attempts on disk."""
