"""Runs in the user's script, beside its `Client`."""
