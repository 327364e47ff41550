# shellcheck shell=bash disable=SC2154 # srun and before come from prepare_step
# What the two job scripts do with their variables.

# Prints the path that a setting has, under our name for it or NeMo Curator's; else the default.
path_of() {
  local name value
  for name in "CURATOR_CLUSTER_$1" "$2"; do
    value=$(clean "${!name:-}")
    if [[ -n $value ]]; then break; fi
  done
  value=$(expand "$value") || return
  value=${value:-$3}
  if [[ -n $image && $value != [/~]* ]]; then value=$BASE_DIR/$value; fi # the container starts there
  absolute "$value"
}

start_job() {
  local image job_dir log_dir marker script entrypoint=(curator-cluster run)
  exit_if_too_late
  image=$(clean "${CONTAINER_IMAGE:-}")
  if [[ ${SLURM_EXPORT_ENV:-} =~ ^(NONE|NIL)$ ]]; then
    echo "curator-cluster: warning: sbatch was told to pass on none of your variables, such as CONTAINER_IMAGE" \
      "(--export=$SLURM_EXPORT_ENV, or SBATCH_EXPORT). To pass them, use sbatch --export=ALL." >&2
  fi
  BASE_DIR=$(whole_path "$(clean "$BASE_DIR")")
  job_dir=$(path_of BASE_JOB_DIR BASE_JOB_DIR "$BASE_DIR/curator-jobs")
  job_dir=$(path_of JOB_DIR JOB_DIR "$job_dir/$SLURM_JOB_ID")
  log_dir=$(path_of LOG_DIR LOGDIR "$job_dir/logs")
  marker=$(path_of DONE_MARKER DONE_MARKER "$log_dir/done.txt")
  export JOB_DIR=${job_dir//\$/\$\$} # the nodes expand it again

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
  BASE_DIR=${BASE_DIR//\$/\$\$}

  if [[ -n ${CURATOR_CLUSTER_JOIN:-} ]]; then exec "${srun[@]}" "${before[@]}" "${entrypoint[@]}"; fi

  local status=0 spares=${CURATOR_CLUSTER_MIN_NODES:-}${CURATOR_CLUSTER_MAX_NODES:-}${CURATOR_CLUSTER_RELEASE_IDLE:-}
  if [[ -n $spares ]]; then
    srun+=(--no-kill)
    rm -f "$marker"
  fi
  start_broker "$log_dir" "$@"
  pass_signals_to "${srun[@]}" "${before[@]}" "${entrypoint[@]}" -- "$@" || status=$?
  # srun reports a node that was lost or taken away even if the job did without it, so the marker has the last word.
  if [[ $status != 0 && (-n $spares || ($status == 137 && $marker -nt $broker/joiner.sbatch)) ]]; then
    status=$(sed -n 's/^  "exit_code": \([0-9]*\).*/\1/p' "$marker" 2>/dev/null | grep . || echo 125)
  fi
  stop_broker
  return "$status"
}

# Runs a command, which gets the signals that are sent to this script, as by sbatch --signal=B:USR1.
pass_signals_to() {
  local name child status=0 was_signalled=1
  "$@" <&0 &
  child=$!
  for name in USR1 USR2 INT TERM; do
    # shellcheck disable=SC2064 # with these values
    trap "was_signalled=1; kill -$name $child 2>/dev/null || true" "$name"
  done
  while ((was_signalled)); do
    was_signalled=0 status=0
    wait "$child" || status=$?
  done
  return "$status"
}
