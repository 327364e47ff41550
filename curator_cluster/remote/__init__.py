"""The code that `submit` sends to other machines, and runs there before anything is known to be installed.

It may import only the standard library, and those of our modules that do the same.
"""
