# shellcheck shell=bash disable=SC2154 # srun and before come from prepare_step
# What the two job scripts do with their variables.

# Prints the path that a setting has, under our name for it or NeMo Curator's; else the default.
path_of() {
  local name value
  for name in "CURATOR_CLUSTER_$1" "$2"; do
    value=$(clean "${!name:-}")
    if [[ -n $value ]]; then break; fi
  done
  value=${value:-$3}
  if [[ -n $image && $value != [/~]* ]]; then value=$BASE_DIR/$value; fi # the container starts there
  absolute "$value"
}

start_job() {
  local image job_dir log_dir marker script entrypoint=(curator-cluster run)
  image=$(clean "${CONTAINER_IMAGE:-}")
  if [[ ${SLURM_EXPORT_ENV:-} =~ ^(NONE|NIL)$ ]]; then
    echo "curator-cluster: warning: sbatch was told to pass on none of your variables, such as CONTAINER_IMAGE" \
      "(--export=$SLURM_EXPORT_ENV, or SBATCH_EXPORT). To pass them, use sbatch --export=ALL." >&2
  fi
  BASE_DIR=$(absolute "$(clean "$BASE_DIR")")
  job_dir=$(path_of JOB_DIR JOB_DIR "$(path_of BASE_JOB_DIR BASE_JOB_DIR "$BASE_DIR/curator-jobs")/$SLURM_JOB_ID")
  log_dir=$(path_of LOG_DIR LOGDIR "$job_dir/logs")
  marker=$(path_of DONE_MARKER DONE_MARKER "$log_dir/done.txt")
  export JOB_DIR=$job_dir

  # Slurm runs a copy of this file, so its neighbour is looked for under the submit directory. Without
  # it, the entrypoint is the installed program.
  if [[ -n ${CURATOR_CLUSTER_PYTHON:-} ]]; then entrypoint=("$CURATOR_CLUSTER_PYTHON" -m curator_cluster run); fi
  for script in "$BASE_DIR"/{,scripts/}container-entrypoint.sh; do
    if [[ -f $script ]]; then entrypoint=(bash "$script"); fi
  done
  if [[ -n ${CONTAINER_ENTRYPOINT:-} ]]; then entrypoint=(bash "$(clean "$CONTAINER_ENTRYPOINT")"); fi

  if [[ -n $image ]]; then
    add_mounts "$(clean "${MOUNTS:-}")"
    mount_if_missing "$BASE_DIR"
    mount_writable "$job_dir"
    mount_writable "$log_dir"
    mount_writable "${marker%/*}"
    mount_writable "$(path_of PROFILES_DIR PROFILESDIR "$job_dir")"
    mount_writable "$(dirname "$(path_of SCHEDULER_FILE SCHEDULER_FILE "$log_dir/scheduler.json")")"
    mount_writable "$(dirname "$(path_of SCHEDULER_LOG SCHEDULER_LOG "$log_dir/scheduler.log")")"
    log_dir=$(on_host "$log_dir") marker=$(on_host "$marker")
    mount_scratch /tmp /var/tmp
  fi
  prepare_step "$log_dir"
  if [[ -n $image ]]; then use_pyxis "$image" "$BASE_DIR"; fi

  if [[ -z ${CURATOR_CLUSTER_MIN_NODES:-} ]]; then
    exec "${srun[@]}" "${before[@]}" "${entrypoint[@]}" -- "$@"
  fi
  # srun reports a lost node even if the job did without it, so the marker has the last word.
  rm -f "$marker"
  "${srun[@]}" --no-kill "${before[@]}" "${entrypoint[@]}" -- "$@" || grep -qs '^  "state": "succeeded"' "$marker" ||
    exit "$(sed -n 's/^  "exit_code": \([0-9]*\).*/\1/p' "$marker" 2>/dev/null | grep . || echo 125)"
}
