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
#SBATCH --exclusive
#SBATCH --mincpus=16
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

# (the shell functions)

exit_if_too_late
log_dir=/jobs/j/logs
add_mounts /:/,/jobs/j:/jobs/j
mount_scratch /tmp /var/tmp
log_dir=$(on_host "$log_dir")
prepare_step "$log_dir"
use_pyxis example.com/curator:1 /
# Warn five minutes before the time limit, but no sooner than halfway.
half=$(((${SLURM_JOB_END_TIME:-0} - $(date +%s)) / 2))
export CURATOR_CLUSTER_WARN_BEFORE=$((half > 0 && half < 300 ? half : 300))
trap : TERM USR1 USR2  # stay for srun, which needs a moment to stop the nodes in order
start_broker "$log_dir"
"${srun[@]}" "${before[@]}" python3 /jobs/j/curator_cluster.zip run
status=$?
stop_broker

# srun reports the highest code of any node. The marker has the job's own.
marker=$log_dir/attempts/$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.0/done.json
recorded=$(sed -n 's/^  "exit_code": \([0-9]*\),$/\1/p' "$marker" 2>/dev/null)
status=${recorded:-$status}
ran_out_of_time() { grep -qs '^  "out_of_time": true' "$1"; }
if ran_out_of_time "$marker"; then
  used=0  # Slurm counts a preemption as a restart too
  for ((restart = 0; restart < ${SLURM_RESTART_COUNT:-0}; restart++)); do
    if ran_out_of_time "$log_dir/attempts/$SLURM_JOB_ID.$restart.0/done.json"; then used=$((used + 1)); fi
  done
  if ((used < 2)); then
    echo "curator-cluster: out of time; requeueing" >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "curator-cluster: out of time, and not requeued: slurm.requeue allows 2" >&2
  fi
fi
exit "$status"
