"""Working with a job from outside. The command line renders what this returns."""
