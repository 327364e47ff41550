#!/usr/bin/env bash
#SBATCH --job-name=curator-cluster
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --open-mode=append

# Runs one script on a Dask cluster of the job's nodes. Flags of sbatch beat the lines above, and
# every variable below, like every setting in docs/settings.md, can come from the environment.
#
#   SCRIPT_PATH=pipeline.py sbatch --nodes=4 scripts/start-slurm.sh
#   CONTAINER_IMAGE=image.sqsh sbatch --gres=gpu:8 scripts/start-slurm.sh python pipeline.py --lang en
set -eu

export BASE_DIR=${BASE_DIR:-$PWD}
export BASE_JOB_DIR=${BASE_JOB_DIR:-$BASE_DIR/curator-jobs}
export JOB_DIR=${JOB_DIR:-$BASE_JOB_DIR/${SLURM_JOB_ID:?start this script with sbatch}}
if [[ $# -eq 0 && -z ${SCRIPT_COMMAND:-}${SCRIPT_PATH:-} ]]; then
  export SCRIPT_PATH=$BASE_DIR/examples/curate.py
fi

# Slurm runs a copy of this file, so its neighbour is looked for under the submit directory. Without
# it, the entrypoint is the installed program.
entrypoint=(curator-cluster run)
for script in "$BASE_DIR"/{,scripts/}container-entrypoint.sh; do
  if [[ -f $script ]]; then entrypoint=(bash "$script"); fi
done
if [[ -n ${CONTAINER_ENTRYPOINT:-} ]]; then entrypoint=(bash "$CONTAINER_ENTRYPOINT"); fi

# One task with all of each node. The nodes end each other in good order, so Slurm need not.
options=(--nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)
options+=(--export=ALL --kill-on-bad-exit=0 --wait=0)
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK"); fi
if [[ -n ${CONTAINER_IMAGE:-} ]]; then
  options+=(--container-image="$CONTAINER_IMAGE" --container-workdir="$BASE_DIR")
  options+=(--container-mounts="${MOUNTS:-$BASE_DIR:$BASE_DIR}")
fi

if [[ -z ${CURATOR_CLUSTER_MIN_NODES:-} ]]; then
  exec srun "${options[@]}" "${entrypoint[@]}" -- "$@"
fi
# srun reports a lost node even if the job did without it, so the marker has the last word.
marker=${DONE_MARKER:-${LOGDIR:-$JOB_DIR/logs}/done.txt}
rm -f "$marker"
srun --no-kill "${options[@]}" "${entrypoint[@]}" -- "$@" || grep -q '^  "state": "succeeded"' "$marker" ||
  exit "$(sed -n 's/^  "exit_code": \([0-9]*\).*/\1/p' "$marker" | grep . || echo 125)"
