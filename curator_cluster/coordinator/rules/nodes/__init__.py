"""The rules for nodes: their states, and how they start, join, leave and get lost."""
