"""Runs in each node's pool process, which holds the Nannies, and in its fork server."""
