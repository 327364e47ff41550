"""The process that starts and watches Ray on one node. Start at program.py."""
