#!/usr/bin/env bash
#SBATCH --job-name=curator-cluster
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --open-mode=append

# Runs one script on a Dask cluster of the job's nodes. A flag of sbatch beats the line above of the
# same name; for --mem-per-cpu or --mem-per-gpu, delete the --mem line. The variables in docs/slurm.md,
# like every setting in docs/settings.md, come from the environment, or from exports that you add here.
#
#   SCRIPT_PATH=pipeline.py sbatch --nodes=4 scripts/start-slurm.sh
#   CONTAINER_IMAGE=image.sqsh sbatch --gres=gpu:8 scripts/start-slurm.sh python pipeline.py --lang en
set -eu
: "${SLURM_JOB_ID:?start this script with sbatch}"

export BASE_DIR=${BASE_DIR:-${PWD//\$/\$\$}} # in a setting, $$ is a dollar sign
export BASE_JOB_DIR=${BASE_JOB_DIR:-$BASE_DIR/curator-jobs}
if [[ $# -eq 0 && -z ${SCRIPT_COMMAND:-}${SCRIPT_PATH:-} ]]; then
  if [[ ${SLURM_EXPORT_ENV:-} =~ ^(NONE|NIL)$ ]]; then # the example would succeed in place of the user's script
    echo "curator-cluster: sbatch passed on none of your variables, so there is no command: use --export=ALL." >&2
    exit 2
  fi
  export SCRIPT_PATH=$BASE_DIR/examples/curate.py
fi

# The rest is in a library. Slurm runs a copy of this file, so the library is looked for beside the original, then in
# the folder that you submit from, and then in the installed package.
original=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o 2>/dev/null) || true
for folder in "$(dirname -- "${original%%[[:space:]]*}")" . scripts; do
  for file in "$folder"/{,../curator_cluster/slurm/}curator-cluster-lib.sh; do
    if [[ -z ${CURATOR_CLUSTER_LIBRARY:-} && -f $file ]]; then CURATOR_CLUSTER_LIBRARY=$(realpath -- "$file"); fi
  done
done
program=(curator-cluster)
if [[ -n ${CURATOR_CLUSTER_PYTHON:-} ]]; then program=("$CURATOR_CLUSTER_PYTHON" -m curator_cluster); fi
CURATOR_CLUSTER_LIBRARY=${CURATOR_CLUSTER_LIBRARY:-$("${program[@]}" scripts --library)} || {
  echo "curator-cluster: not installed on $HOSTNAME: copy curator-cluster-lib.sh beside this script." >&2
  exit 2
}
export CURATOR_CLUSTER_LIBRARY
# shellcheck source=curator_cluster/slurm/curator-cluster-lib.sh
source "$CURATOR_CLUSTER_LIBRARY"
run_job_script "$@"
