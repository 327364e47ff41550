"""The Ray engine. launch/ runs in the agent, server/ in the parent of Ray's processes, and worker/ in each worker."""
