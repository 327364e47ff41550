#!/bin/sh
attempt=${0%/*}/attempts/$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.$SLURM_STEP_ID
if [ ! -e "$attempt/done.json" ] && ! grep -Eqs '^  "phase": "(running|stopping|ended)"' "$attempt/state.json"; then
  mkdir -p "$attempt" && touch "$attempt/exited_$SLURM_NODEID"
fi
# The job has its verdict, but a node that is frozen or out of reach may keep the step alive.
if [ -e "$attempt/cut_short" ]; then scontrol update StepId="$SLURM_JOB_ID.$SLURM_STEP_ID" TimeLimit=1; fi
if [ -n "$SLURM_TASK_EPILOG" ]; then exec "$SLURM_TASK_EPILOG"; fi
