"""The programs that form a cluster on the nodes. Each has a folder here, and a record in registry.py."""
