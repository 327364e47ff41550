#!/bin/bash
#SBATCH --job-name=dedup
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --chdir=/
#SBATCH --output=/jobs/j/output.log
#SBATCH --open-mode=append
#SBATCH --partition=batch
#SBATCH --time=4:00:00
#SBATCH --gres=gpu:a100:8
#SBATCH --cpus-per-task=16
#SBATCH --mem=65536M
#SBATCH --requeue
#SBATCH --mail-type=END
#SBATCH --comment="a \"b\" \#c"

export CURATOR_CLUSTER_RMM_POOL_SIZE=72GiB
export CURATOR_CLUSTER_MODE=dask
export CURATOR_CLUSTER_COMMAND='echo one
echo two
'
export CURATOR_CLUSTER_ENV='{
  "SWITCH": "on",
  "COUNTRY": "no",
  "VERSION": "1.10",
  "NOTE": "café 😀"
}'
export CURATOR_CLUSTER_JOB_DIR=/jobs/j
export CURATOR_CLUSTER_WORKDIR=/
export CURATOR_CLUSTER_WARN_BEFORE=300
# Slurm gives the job's end in a variable only from 23.02.
deadline=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)}
if [[ $deadline =~ ^[0-9]+$ ]]; then export CURATOR_CLUSTER_DEADLINE=$deadline; fi

trap : TERM  # stay for srun, which needs a moment to stop the nodes in order
srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --export=ALL --kill-on-bad-exit=0 --wait=0 --cpus-per-task=16 \
  '--container-image=example.com#curator:1' --container-mounts=/:/,/jobs/j:/jobs/j \
  sh -c 'if [ -f "$1" ]; then exec "$0" "$1" run; fi; exec "$0" -m curator_cluster run' python3 /jobs/j/curator_cluster.zip
status=$?

marker=/jobs/j/logs/attempts/"$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.0"/done.json
# srun reports the highest code of any node. The marker has the job's own.
recorded=$(sed -n 's/^  "exit_code": \([0-9]*\),$/\1/p' "$marker" 2>/dev/null)
status=${recorded:-$status}
if grep -qs '^  "out_of_time": true' "$marker"; then
  if ((${SLURM_RESTART_COUNT:-0} < 2)); then
    echo "curator-cluster: out of time; requeueing" >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "curator-cluster: out of time, and not requeued: slurm.requeue allows 2" >&2
  fi
fi
exit "$status"
