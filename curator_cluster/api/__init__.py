"""The public API: `submit`, `Job`, `Cluster`, `stage` and `connect`. It runs in the user's Python."""
