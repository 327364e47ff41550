"""Working with a job from outside it."""
