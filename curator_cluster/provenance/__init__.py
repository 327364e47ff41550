"""What a job ran: finding the user's code, keeping it in the record, and holding the nodes to one version of it.

search.py         which files are code
environments.py   a Python's installed packages, and the folders of its editable installs
git.py            the commit and the uncommitted edits
code.py           reads the code into memory
redaction.py      masks what looks like a secret
record.py         JOB_DIR/record/, which a colleague may read
history.py        the owner's private list of the versions that a job has met
pinning.py        the file from which hook/ serves the code to each Python
shell_scripts.py  the same for a snapshot's shell scripts
"""
