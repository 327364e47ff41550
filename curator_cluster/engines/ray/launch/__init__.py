"""Ray's part in a node's agent. It imports no Ray."""
