"""The job directory: where each file lies, what it holds, and who writes it. See docs/job-directory.md."""
