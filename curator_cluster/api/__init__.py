"""The public face of the package: `submit`, `Job`, `Cluster`, `stage` and `connect`. It runs in the user's Python."""
