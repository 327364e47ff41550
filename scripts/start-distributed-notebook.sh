#!/usr/bin/env bash
#SBATCH --job-name=curator-notebook
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --open-mode=append

# Holds a Dask cluster of the job's nodes, with JupyterLab on the first. The job's output, and
# `curator-cluster status`, give the ssh line and the address. Flags of sbatch beat the lines above,
# and every variable below, like every setting in docs/settings.md, can come from the environment.
#
#   CURATOR_CLUSTER_IDLE_TIMEOUT=30m sbatch --gres=gpu:8 scripts/start-distributed-notebook.sh
set -eu

unset SCRIPT_COMMAND SCRIPT_PATH CURATOR_CLUSTER_COMMAND CURATOR_CLUSTER_SCRIPT_PATH
export BASE_DIR=${BASE_DIR:-$PWD}
export BASE_JOB_DIR=${BASE_JOB_DIR:-$BASE_DIR/curator-jobs}

# Slurm runs a copy of this file, so it cannot share these lines with start-slurm.sh.
entrypoint=(curator-cluster run)
for script in "$BASE_DIR"/{,scripts/}container-entrypoint.sh; do
  if [[ -f $script ]]; then entrypoint=(bash "$script"); fi
done
if [[ -n ${CONTAINER_ENTRYPOINT:-} ]]; then entrypoint=(bash "$CONTAINER_ENTRYPOINT"); fi

nodes=${SLURM_JOB_NUM_NODES:?start this script with sbatch}
options=(--nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --export=ALL --kill-on-bad-exit=0 --wait=0)
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK"); fi
if [[ -n ${CONTAINER_IMAGE:-} ]]; then
  options+=(--container-image="$CONTAINER_IMAGE" --container-mounts="${MOUNTS:-$BASE_DIR:$BASE_DIR}")
fi
exec srun "${options[@]}" "${entrypoint[@]}"
