"""Working with a job from outside. It prints nothing: the command line renders what this returns.

`target` finds what a name stands for, `gather` collects the facts about it, and `judgement` turns those into
the one answer that all else goes by.
"""
