"""A job as seen from outside, by a command or a user's Python: submitting, finding, watching and stopping it."""
