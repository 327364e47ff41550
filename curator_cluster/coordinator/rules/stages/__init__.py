"""The rules for stages: the order of a job file's, and the swap of workers for `cc.stage`."""
