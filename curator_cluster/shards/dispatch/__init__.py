"""Gives shards to the workers, and deals with what becomes of them. It runs in the user's script."""
