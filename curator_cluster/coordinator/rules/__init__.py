"""The rules of a job. Nothing in this folder touches a socket, a file or a clock. Start reading at job.py."""
