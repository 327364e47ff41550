#!/bin/bash
#SBATCH --job-name=job
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --chdir=/var/tmp/cc-2eiqopey
#SBATCH --output=/var/tmp/cc-2eiqopey/curator-jobs/job-20270101-052144-6894/output.log
#SBATCH --open-mode=append
#SBATCH --exclusive
#SBATCH --mem=0

export CURATOR_CLUSTER_WORKERS=1
export CURATOR_CLUSTER_MODE=dask
export CURATOR_CLUSTER_COMMAND='python pipeline.py'
export CURATOR_CLUSTER_JOB_DIR=/var/tmp/cc-2eiqopey/curator-jobs/job-20270101-052144-6894
export CURATOR_CLUSTER_WORKDIR=/var/tmp/cc-2eiqopey
# Slurm gives the job's end in a variable only from 23.02.
deadline=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)}
if [[ $deadline =~ ^[0-9]+$ ]]; then export CURATOR_CLUSTER_DEADLINE=$deadline; fi

trap : TERM  # stay for srun, which needs a moment to stop the nodes in order
srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --export=ALL --kill-on-bad-exit=0 --wait=0 \
  /var/tmp/curator-cluster-tests-0/released/bin/python -m curator_cluster run
status=$?

marker=/var/tmp/cc-2eiqopey/curator-jobs/job-20270101-052144-6894/logs/attempts/"$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.0"/done.json
# srun reports the highest code of any node. The marker has the job's own.
recorded=$(sed -n 's/^  "exit_code": \([0-9]*\),$/\1/p' "$marker" 2>/dev/null)
status=${recorded:-$status}
exit "$status"
