# shellcheck shell=bash
# What every batch script of curator-cluster runs: the job scripts, the script of `submit`, and that of a further node.
# It holds only what must happen outside the container. It needs bash 4, Slurm's commands, coreutils and setsid.
#
# A script sources this file, sets any of these variables, and ends with run_job.

container=()             # a function below with its arguments: use_pyxis or use_apptainer
script_arguments=()      # for a further node, which runs a copy of the script
survives_lost_nodes=0
max_requeues=0           # for running out of time
has_own_entrypoint=0     # a script of the user's, which may do more than run the cluster
mounts=                  # SOURCE:TARGET[:FLAGS],...

# --- The driver ---

# run_job LOGDIR ENTRYPOINT...: runs the entrypoint once on each node, and exits with the job's code.
run_job() {
  local log_dir=$1 status=0 recorded is_out_of_time=0
  shift
  exit_if_too_late
  prepare_step
  ${container[@]+"${container[@]}"}
  if ((survives_lost_nodes)); then srun+=(--no-kill); fi
  if ((max_requeues)); then warn_by_default; fi
  start_broker "$log_dir"
  run_step "${srun[@]}" "${before[@]}" "$@" || status=$?

  # srun reports the highest code of any node, even of one that the job did without, and 1 if the kernel has killed a
  # worker for its memory. The job leaves its own.
  if [[ -n $broker && -e $broker/exit_code ]] && read -r recorded <"$broker/exit_code"; then
    if [[ -e $broker/is_whole_task ]]; then has_own_entrypoint=0; fi # it has handed over to us with exec
    if ((recorded || survives_lost_nodes || !has_own_entrypoint || status == 137)); then status=$recorded; fi
    if [[ -e $broker/out_of_time ]]; then is_out_of_time=1; fi
  fi
  stop_broker
  if ((status)) && is_preempted_for_requeue; then
    echo "curator-cluster: preempted; requeueing" >&2
    slurm scontrol requeue "$(own_job)" || true
  elif ((max_requeues && is_out_of_time)); then
    requeue "$log_dir/requeues_$SLURM_JOB_ID"
  fi
  exit "$status"
}

# Prints the name of this job alone. One element of an array has the id of the whole array.
own_job() {
  if [[ ${SLURM_ARRAY_JOB_ID:-} == "$SLURM_JOB_ID" ]]; then
    echo "${SLURM_JOB_ID}_$SLURM_ARRAY_TASK_ID"
  else
    echo "$SLURM_JOB_ID"
  fi
}

# run_step SRUN...: its tasks get the signals that are sent to this script, as by sbatch --signal=B:USR1. srun itself
# must not, as it answers SIGTERM by killing them. So it leaves our process group, which scancel --full signals.
run_step() {
  local name child status=0 was_signalled=1
  setsid "$@" <&0 &
  child=$!
  for name in USR1 USR2 HUP INT TERM; do
    # shellcheck disable=SC2064 # with these values
    trap "was_signalled=1; signal_step $name 2>/dev/null || kill -$name $child 2>/dev/null || true" "$name"
  done
  while ((was_signalled)); do
    was_signalled=0 status=0
    wait "$child" || status=$?
  done
  return "$status"
}

# Fails if the step has not started yet.
signal_step() {
  local step
  step=$(slurm squeue --noheader --all --steps --jobs="$SLURM_JOB_ID" --format='%i %j' | sed -n "s/ $step_name\$//p")
  [[ -n $step ]] && slurm scancel --signal="$1" "$step"
}

# A grace time begins with SIGTERM. Before 24.05, Slurm requeues only a job that still runs when that time is over.
is_preempted_for_requeue() {
  local state preempted may_requeue partition qos mode
  IFS='|' read -r state preempted may_requeue partition qos _ < <(job_fields State PreemptTime Requeue Partition QOS)
  if [[ $state != RUNNING || $preempted != [0-9]* || $may_requeue != 1 ]]; then return 1; fi
  mode=$(timeout 10 sacctmgr --noheader --parsable2 show qos name="$qos" format=PreemptMode 2>/dev/null)
  if [[ ${mode:-cluster} == cluster ]]; then mode=$(slurm sinfo --noheader --partition="$partition" --format=%M); fi
  ((max_requeues)) || [[ ${mode^^} == *REQUEUE* ]]
}

# Five minutes before the time limit, but no sooner than halfway.
warn_by_default() {
  local half=$(((${SLURM_JOB_END_TIME:-0} - $(date +%s)) / 2))
  export CURATOR_CLUSTER_WARN_BEFORE=${CURATOR_CLUSTER_WARN_BEFORE:-$((half > 0 && half < 300 ? half : 300))}
}

# requeue FILE: which counts them, as Slurm's own count includes preemptions.
requeue() {
  local used=0
  if [[ ${SLURM_RESTART_COUNT:-0} != 0 && -s $1 ]]; then read -r used <"$1"; fi
  if ((used < max_requeues)); then
    echo $((used + 1)) >"$1" || true
    echo "curator-cluster: out of time; requeueing" >&2
    slurm scontrol requeue "$(own_job)" || true
  else
    echo "curator-cluster: out of time, and not requeued: slurm.requeue allows $max_requeues" >&2
  fi
}

# --- The job scripts ---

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

# run_job_script [COMMAND...]: run_job, as the variables of docs/slurm.md describe it.
run_job_script() {
  local image job_dir log_dir script entrypoint=(curator-cluster run)
  image=$(clean "${CONTAINER_IMAGE:-}")
  if [[ ${SLURM_EXPORT_ENV:-} =~ ^(NONE|NIL)$ ]]; then
    echo "curator-cluster: warning: sbatch was told to pass on none of your variables, such as CONTAINER_IMAGE" \
      "(--export=$SLURM_EXPORT_ENV, or SBATCH_EXPORT). To pass them, use sbatch --export=ALL." >&2
  fi
  BASE_DIR=$(whole_path "$(clean "$BASE_DIR")")
  job_dir=$(path_of BASE_JOB_DIR BASE_JOB_DIR "$BASE_DIR/curator-jobs")
  job_dir=$(path_of JOB_DIR JOB_DIR "$job_dir/$SLURM_JOB_ID")
  log_dir=$(path_of LOG_DIR LOGDIR "$job_dir/logs")

  if [[ -n ${CURATOR_CLUSTER_PYTHON:-} ]]; then entrypoint=("$CURATOR_CLUSTER_PYTHON" -m curator_cluster run); fi
  for script in "$BASE_DIR"/{,scripts/}container-entrypoint.sh; do
    if [[ -f $script ]]; then entrypoint=(bash "$script") has_own_entrypoint=1; fi
  done
  if [[ -n ${CONTAINER_ENTRYPOINT:-} ]]; then entrypoint=(bash "$(clean "$CONTAINER_ENTRYPOINT")") has_own_entrypoint=1; fi
  if [[ -z ${CURATOR_CLUSTER_JOIN:-} ]]; then entrypoint+=(-- "$@"); fi

  if [[ -n $image ]]; then
    add_mounts "$(clean "${MOUNTS:-}")"
    mount_if_missing "$BASE_DIR"
    mount_writable "$job_dir"
    mount_writable "$log_dir"
    mount_writable "$(dirname "$(path_of DONE_MARKER DONE_MARKER "$log_dir/done.txt")")"
    mount_writable "$(path_of PROFILES_DIR PROFILESDIR "$job_dir")"
    mount_writable "$(dirname "$(path_of SCHEDULER_FILE SCHEDULER_FILE "$log_dir/scheduler.json")")"
    mount_writable "$(dirname "$(path_of SCHEDULER_LOG SCHEDULER_LOG "$log_dir/scheduler.log")")"
    mount_scratch /tmp /var/tmp
    log_dir=$(on_host "$log_dir") container=(use_pyxis "$image" "$BASE_DIR")
  fi
  if [[ -n ${CURATOR_CLUSTER_MIN_NODES:-}${CURATOR_CLUSTER_MAX_NODES:-}${CURATOR_CLUSTER_RELEASE_IDLE:-} ]]; then
    survives_lost_nodes=1
  fi
  export JOB_DIR=${job_dir//\$/\$\$} BASE_DIR=${BASE_DIR//\$/\$\$} # the nodes expand them again
  script_arguments=("$@")
  run_job "$log_dir" "${entrypoint[@]}"
}

# --- The step: one task on each node, which holds all that the job was granted there ---

# Slurm's commands read these variables as if they were flags.
slurm() (
  unset SLURM_CLUSTERS "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SCONTROL_@}" "${!SBATCH_@}" "${!SINFO_@}"
  SLURM_TIME_FORMAT=%s exec "$@"
)

# job_fields NAME...: prints these fields of squeue for this job, each followed by a bar.
job_fields() {
  local format
  printf -v format '%s:|,' JobID "$@"
  # The id of an array also lists its other elements.
  slurm squeue --noheader --noconvert --all --jobs="$SLURM_JOB_ID" --Format="${format%,}" 2>/dev/null |
    sed -n "s/^$SLURM_JOB_ID|//p"
}

# Puts the srun command into the array `srun`, what must stand before the task's own command into `before`, and the
# number of the job's GPUs into `job_gpus`.
prepare_step() {
  local nodes=$SLURM_JOB_NUM_NODES started ends memory per_gpu sharing per_node per_job per_task tasks
  unset SLURM_CLUSTERS "${!SCONTROL_@}" # they would send the epilog's scontrol to another cluster
  IFS='|' read -r started ends memory per_gpu sharing per_node per_job per_task tasks _ < <(
    job_fields StartTime EndTime MinMemory mem-per-tres OverSubscribe tres-per-{node,job,task} NumTasks) || true

  if [[ $ends == [0-9]* ]]; then export SLURM_JOB_END_TIME=$ends; fi # Slurm sets this itself only from 23.02
  # For the bill. Run by hand inside an allocation, this script accounts for its own time only.
  if [[ ${0##*/} == slurm_script && $started == [0-9]* ]]; then export CURATOR_CLUSTER_BATCH_STARTED=$started; fi
  # For `logs`, once Slurm has forgotten the job. In a container, rank 0 could not ask for them.
  CURATOR_CLUSTER_BATCH_OUTPUTS=$(readlink "/proc/$$/fd/1" "/proc/$$/fd/2" | grep ^/ | uniq) || true
  export CURATOR_CLUSTER_BATCH_OUTPUTS

  # Sites change srun's defaults, so each one that matters is spelled out. The nodes end each other in good order.
  srun=(srun --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --cpu-bind=none)
  step_name=curator-cluster-$SLURM_JOB_ID-$$
  srun+=(--job-name="$step_name" --export=ALL --kill-on-bad-exit=0 --wait=0)
  export SLURM_OOM_KILL_STEP=0 # a worker that runs out of memory restarts. Before 24.11, srun would refuse the flag.
  hide_from_srun
  if [[ -n $memory ]]; then drop_inherited_memory "$memory" "$per_gpu"; fi
  ask_for_gpus "$sharing" "$per_node" "$per_job" "$per_task" "$tasks"
}

# srun reads these as if they were flags. They would shrink the step, refuse it or divert its output.
hide_from_srun() {
  local name
  before=(env) # programs read these six, so the task gets them back
  for name in SLURM_{JOB_NAME,CPUS_PER_{TASK,GPU},GPUS{,_PER_NODE,_PER_TASK}}; do
    if [[ -n ${!name:-} ]]; then before+=("$name=${!name}"); fi
    unset "$name"
  done
  unset "${!SRUN_@}" "${!SLURM_NTASKS@}" "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_BIND@}" "${!SLURM_TRES_@}" \
    SLURM_{NPROCS,GPUS_PER_SOCKET,GPU_BIND,GRES,STEP_GRES,HINT,DISTRIBUTION,DIST_PLANESIZE,HOSTFILE} \
    SLURM_{EXACT,EXCLUSIVE,OVERCOMMIT,IMMEDIATE,DEPENDENCY,TIMELIMIT,CONTAINER,BCAST,SEND_LIBS,TEST_EXEC} \
    SLURM_{LABELIO,STDINMODE,STDOUTMODE,STDERRMODE,REMOTE_CWD,WORKING_DIR}
}

# drop_inherited_memory AMOUNT PER_GPU: a job that was queued from inside another has that one's variable too.
drop_inherited_memory() {
  if [[ $2 == *gpu* ]]; then unset SLURM_MEM_PER_{NODE,CPU}; else unset SLURM_MEM_PER_GPU; fi
  if [[ ${SLURM_MEM_PER_NODE:-}M != "$1" ]]; then unset SLURM_MEM_PER_NODE; fi
  if [[ ${SLURM_MEM_PER_CPU:-}M != "$1" || -n ${SLURM_MEM_PER_NODE:-} ]]; then unset SLURM_MEM_PER_CPU; fi
}

# Prints how many GPUs a list of resources names, as in gpu:a100:2(S:0),nic:1 or gres/gpu=2.
gpus_in() {
  local entry sum=0
  while read -r -d , entry; do
    if [[ ${entry%%(*} =~ ^(gres.)?gpu([:=].*)?[:=]([0-9]+)$ ]]; then sum=$((sum + BASH_REMATCH[3])); fi
  done <<<"$1,"
  echo "$sum"
}

# has_whole_nodes OVERSUBSCRIBE: in newer releases that field is NO for every job, and another tells.
has_whole_nodes() { [[ $1 == NO && $(job_fields Exclusive) != @(NO|USER|MCS|TOPO)\|* ]]; }

# ask_for_gpus OVERSUBSCRIBE PER_NODE PER_JOB PER_TASK TASKS. A step gets only the GPUs that it asks for, and once it
# names any resource, it inherits none of the others.
ask_for_gpus() {
  local resources count each=${SLURM_GPUS_ON_NODE:-0} is_even=1 others=
  job_gpus=$(($(gpus_in "$3") + $(gpus_in "$4") * ${5:-0}))
  if has_whole_nodes "$1"; then
    job_gpus=0
    while read -r _ resources; do
      count=$(gpus_in "$resources")
      job_gpus=$((job_gpus + count)) is_even=$((is_even && count == each))
    done < <(slurm sinfo --all --noheader --Node --nodes="$SLURM_JOB_NODELIST" --format='%N %G' | sort -u)
  elif ((job_gpus)); then
    is_even=0 # Slurm has shared them out as it liked
  fi
  if ((is_even)); then job_gpus=$((each * SLURM_JOB_NUM_NODES)); fi
  while read -r -d , resources; do
    case ${resources#gres?} in '' | N/A | gpu | gpu:*) ;; *) others+=,${resources#gres?} ;; esac
  done <<<"$2,"
  if ((job_gpus && is_even)); then
    srun+=(--gres="gpu:$each$others")
  elif ((job_gpus)); then
    srun+=(--gpus="$job_gpus" ${others:+--gres="${others#,}"})
  fi
}

# Slurm runs a task's epilog outside any container, even if that never started. Ours leaves a note for the other
# nodes, which would otherwise wait for this one until --start-timeout.
add_epilog() {
  cat >"$broker/task-epilog.sh" <<'EPILOG' || return 0
#!/bin/sh
attempt=${0%/*/*}/attempts/$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.$SLURM_STEP_ID
if [ ! -e "${0%/*}/started" ] && [ ! -e "$attempt/done.json" ]; then
  mkdir -p "$attempt" && touch "$attempt/exited_$SLURM_NODEID"
fi
# The job has its verdict, but a node that is frozen or out of reach may keep the step alive.
if [ -e "$attempt/cut_short" ]; then scontrol update StepId="$SLURM_JOB_ID.$SLURM_STEP_ID" TimeLimit=1; fi
if [ -n "$SLURM_TASK_EPILOG" ]; then exec "$SLURM_TASK_EPILOG"; fi
EPILOG
  chmod +x "$broker/task-epilog.sh" || return 0
  if [[ -x $broker/task-epilog.sh ]]; then srun+=(--task-epilog="$broker/task-epilog.sh"); fi
}

# --- The broker: it relays rank 0's calls to Slurm, because a container has no sbatch or scontrol ---
# The other end is broker.py. A further node, a joiner, is a job that runs this script with CURATOR_CLUSTER_JOIN set.

# A joiner whose job has ended while it was queued need not start a container to find that out.
exit_if_too_late() {
  if [[ -n ${CURATOR_CLUSTER_JOIN:-} && -e $CURATOR_CLUSTER_JOIN/done.json ]]; then
    echo "curator-cluster: the job that asked for this node has ended." >&2
    exit 0
  fi
  if [[ -z ${CURATOR_CLUSTER_ASKED_BY:-} ]]; then return; fi
  case $(slurm squeue --noheader --jobs="$CURATOR_CLUSTER_ASKED_BY" --format=%T 2>&1) in
    '' | *'Invalid job id'* | PENDING | COMPLETING)
      echo "curator-cluster: job $CURATOR_CLUSTER_ASKED_BY has ended, so it no longer needs this node." >&2
      exit 0
      ;;
  esac
  unset CURATOR_CLUSTER_ASKED_BY
}

# start_broker LOGDIR: makes the private folder `broker`, through which the job and this script talk.
start_broker() {
  unset CURATOR_CLUSTER_BROKER
  joiner_name=curator-joiner-$SLURM_JOB_ID-$$ broker_logs=$1 broker=$1/.broker-$SLURM_JOB_ID-$$
  # If this fails, the entrypoint says what is wrong with LOGDIR.
  if [[ -n ${CURATOR_CLUSTER_JOIN:-} ]] || ! { mkdir -p "$1" && mkdir -m 700 "$broker"; } 2>/dev/null; then
    broker=
    return
  fi
  export CURATOR_CLUSTER_BROKER=${broker##*/}
  add_epilog
  # sbatch reads no #SBATCH line after the first command. Those describe the first allocation.
  (umask 077 && sed '1a :' "$0" >"$broker/joiner.sbatch") 2>/dev/null || true
  take_calls </dev/null >/dev/null 2>&1 &
  broker_pid=$!
}

# A question is a file with a verb and its arguments, one on each line.
take_calls() {
  local question words milliseconds=50 seconds
  set +eu
  trap '' USR1 USR2
  trap 'kill $! 2>/dev/null; exit' TERM
  while kill -0 $$; do
    for question in "$broker"/*.ask; do
      mapfile -t words <"$question" || continue
      rm -f "$question"
      answer "${words[@]}" >"$broker/.answer" && mv "$broker/.answer" "${question%.ask}.answer"
      milliseconds=50
    done
    # One call is often followed by another, but most jobs make none, and the whole site shares the file server.
    milliseconds=$((milliseconds < 2000 ? milliseconds * 102 / 100 : milliseconds))
    printf -v seconds %d.%03d $((milliseconds / 1000)) $((milliseconds % 1000))
    sleep "$seconds" &
    wait $!
  done
}

stop_broker() {
  if [[ -z $broker ]]; then return; fi
  kill "$broker_pid" 2>/dev/null || true
  wait "$broker_pid" 2>/dev/null || true
  if [[ -e $broker/has_queued ]]; then answer end >/dev/null; fi
  rm -rf "$broker" || true
}

# answer VERB [ARGUMENT...]: prints what Slurm says, and its exit code as the last line.
answer() {
  local code=0
  case $1 in
    show) slurm scontrol --oneliner --details show job "$SLURM_JOB_ID" ;;
    features) slurm sinfo --all --noheader --Node --nodes="$SLURMD_NODENAME" --format=%b ;;
    keep) (cd "$broker" && slurm scontrol update JobId="$(own_job)" NodeList="$2" && rm -f slurm_job_*_resize.*sh) ;;
    queue) (queue_joiner "${@:2}") ;;
    list) list_joiners --format='%i %T %r' ;;
    running) slurm squeue --noheader --all --user="$UID" --states=RUNNING,COMPLETING,SUSPENDED --format=%A ;;
    state) slurm squeue --noheader --all --states=all --jobs="$2" --format=%T ;;
    cancel) if list_joiners --format=%i | grep -xF -e "$2"; then slurm scancel "$2"; fi ;;
    end) end_joiners ;;
    *) false ;;
  esac 2>&1 || code=$?
  printf '\n%s\n' "$code"
}

list_joiners() { slurm squeue --noheader --all --user="$UID" --name="$joiner_name" "$@"; }

# Those that run have been told to stop. The shortest time limit ends one that is frozen.
end_joiners() {
  local id state
  list_joiners --format='%i %T' | while read -r id state; do
    case $state in
      RUNNING) slurm scontrol update JobId="$id" TimeLimit=1 ;;
      COMPLETING) ;;
      *) slurm scancel "$id" ;;
    esac || true
  done
}

# queue_joiner ATTEMPT FLAG...
queue_joiner() {
  local name
  if [[ $broker_logs == *\\* ]]; then refuse "Slurm drops the backslash from $broker_logs: use another LOGDIR."; fi
  CURATOR_CLUSTER_ASKED_BY=$(own_job)
  export CURATOR_CLUSTER_JOIN=$1 CURATOR_CLUSTER_ASKED_BY
  if [[ ${TMPDIR:-} == *"$SLURM_JOB_ID"* ]]; then unset TMPDIR; fi
  for name in "${!SLURM@}"; do
    case $name in SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT) ;; *) unset "$name" ;; esac
  done
  unset {CUDA,ROCR}_VISIBLE_DEVICES GPU_DEVICE_ORDINAL CURATOR_CLUSTER_{BROKER,BATCH_STARTED,WARN_BEFORE}
  touch "$broker/has_queued"
  slurm sbatch --parsable "${@:2}" --job-name="$joiner_name" --output="${broker_logs//%/%%}/joiner_%j.log" \
    "$broker/joiner.sbatch" ${script_arguments[@]+"${script_arguments[@]}"}
}

# --- Paths ---

refuse() {
  echo "curator-cluster: $*" >&2
  exit 2
}

# A value without the space, CR, BOM or quotes that editors and shells leave around it.
clean() {
  local value=${1//$'\xef\xbb\xbf'/}
  value=${value#"${value%%[![:space:]]*}"}
  value=${value%"${value##*[![:space:]]}"}
  case $value in \"*\" | \'*\') clean "${value:1:${#value}-2}" ;; *) printf '%s' "$value" ;; esac
}

# expand PATH: replaces $NAME, ${NAME} and $$, as the nodes do. Fails if a variable has no value.
expand() {
  local rest=$1 name value result=
  while [[ $rest =~ \$(\$|[A-Za-z_][A-Za-z0-9_]*|\{[^}]*\}?) ]]; do
    result+=${rest%%"${BASH_REMATCH[0]}"*} rest=${rest#*"${BASH_REMATCH[0]}"} name=${BASH_REMATCH[1]}
    if [[ $name == \{*\} ]]; then name=${name:1:-1}; fi
    if [[ $name == '$' ]]; then value=$name; else value=$(printenv -- "$name") || true; fi
    if [[ -z $value ]]; then
      echo "curator-cluster: $1 is not valid in the batch script: \$$name is not set. Set it, or write \$\$ for a dollar sign." >&2
      return 2
    fi
    result+=$value
  done
  printf '%s' "$result$rest"
}

absolute() { realpath --no-symlinks --canonicalize-missing -- "${1/#\~/$HOME}"; }

whole_path() {
  local path
  path=$(expand "$1") && absolute "$path"
}

# --- The container around each task: its mounts, its image and the GPU driver ---

# add_mounts LIST: as users type it. pyxis takes only absolute paths.
add_mounts() {
  local entry source target flags
  while read -r -d , entry; do
    IFS=: read -r source target flags <<<"$(clean "$entry")"
    case $source in '') continue ;; tmpfs | umount) ;; *) source=$(absolute "$source") ;; esac
    mounts+=${mounts:+,}$source:$(absolute "${target:-$source}")${flags:+:$flags}
  done <<<"$1,"
}

# Prints where a path of the container lies on the host. Fails if no mount leads there.
on_host() {
  local source target found=
  while IFS=: read -r -d , source target _; do
    if [[ $source == /* && $1/ == "${target%/}"/* ]]; then found=${source%/}${1#"${target%/}"}; fi
  done <<<"$mounts,"
  printf '%s' "${found:-$1}"
  [[ -n $found ]]
}

refuse_to_mount() {
  if [[ $1 == *[,:]* ]]; then refuse "$1 cannot be mounted in a container: use a path with no comma or colon."; fi
}

# For a folder that must be there. It comes first, so that the other mounts may lie inside it.
mount_if_missing() {
  if on_host "$1" >/dev/null; then return; fi
  refuse_to_mount "$1"
  mounts=$1:$1${mounts:+,}$mounts
}

# For a folder that the job writes. It comes last, so that no read-only mount hides it.
mount_writable() {
  local source
  source=$(on_host "$1") || true
  refuse_to_mount "$source"
  mkdir -p "$source" || refuse "cannot write to $source: set JOB_DIR to a place that you can write."
  if [[ ,$mounts, != *",$source:$1,"* ]]; then mounts+=${mounts:+,}$source:$1; fi
}

# mount_scratch FOLDER...: under enroot /tmp is in memory, so the host's places for scratch are
# mounted under /host. A folder that the user made may exist on this node alone, so its nearest parent
# from the site is taken.
mount_scratch() {
  local folder mounted=
  for folder in "$@" "${CURATOR_CLUSTER_SCRATCH_DIR:-}" "${DASK_TEMPORARY_DIRECTORY:-}" \
    "${SLURM_TMPDIR:-}" "${TMPDIR:-}"; do
    folder=$(expand "$(clean "$folder")" 2>/dev/null) || continue # only the nodes may have its variables
    if [[ $folder != /* || $folder == *[,:]* ]] || on_host "$folder" >/dev/null; then continue; fi
    folder=$(absolute "$folder")
    while [[ $folder == /*/* && (! -d $folder || -O $folder) ]]; do folder=${folder%/*}; done
    if [[ -d $folder && $folder != / && $mounted: != *":$folder:"* ]]; then
      mounted+=:$folder
      mounts+=${mounts:+,}$folder:/host$folder
    fi
  done
  export CURATOR_CLUSTER_HOST_DIRS=${mounted#:}
}

# pyxis takes an image for a file only if it starts with . or /, and wants # after a registry.
pyxis_image() {
  local image=${1#file://} user=
  case $image in
    dockerd://* | podman://*) ;;
    [/.~]* | *.sqsh | *.squashfs | *.sif) image=$(absolute "$image") ;;
    *) if [[ -f $image ]]; then image=$(absolute "$image"); fi ;;
  esac
  if [[ $image == /* && ! -e $image ]]; then refuse "there is no image $image on $HOSTNAME: correct its path."; fi
  if [[ $image != /* && $image != dockerd://* && $image != podman://* ]]; then
    image=${image#docker://}
    if [[ $image == docker:*[/:]* ]]; then image=${image#docker:}; fi
    if [[ $image =~ ^(.*[/#])?([^:@]+)(:[^@]+)?@(sha256:.*)$ ]]; then
      image=${BASH_REMATCH[1]}${BASH_REMATCH[2]}:${BASH_REMATCH[4]}
    fi
    if [[ $image == *@* ]]; then user=${image%@*}@ image=${image##*@}; fi
    if [[ $image != *#* && $image == */* && ${image%%/*} =~ [.:]|^localhost$ ]]; then image=${image/\//#}; fi
    case $image in docker.io#* | index.docker.io#*) image=${image#*#} ;; esac # enroot knows Docker Hub by no name
  fi
  printf '%s' "$user$image"
}

# Runs in the container. enroot starts it through a login shell, whose profile may drop the image's
# PATH and put ~/.local/bin first. It keeps the image's variables in /etc/environment.
prefer_image() {
  image_path=
  if [ -f /etc/rc ]; then image_path=$(sed -n 's|^PATH=/|/|p' /etc/environment 2>/dev/null) || true; fi
  if [ -n "$image_path" ]; then PATH=$image_path:${PATH#"$image_path":}; fi
  # What `pip install --user` left in a mounted home must not replace the image's own Dask.
  for installed in "${HOME:-}"/.local/lib/python3*/site-packages/distributed; do
    if [ -d "$installed" ] && [ -n "$image_path${APPTAINER_CONTAINER:-}" ] && [ -z "${PYTHONNOUSERSITE:-}" ] &&
      ! python3 -c 'import distributed, site, sys; sys.exit(distributed.__file__.startswith(site.USER_SITE))' &&
      python3 -s -c 'import click, cryptography, distributed'; then
      echo "curator-cluster: warning: ignoring the packages in ~/.local, whose Dask would replace the image's."
      export PYTHONNOUSERSITE=1
    fi 2>/dev/null
  done >&2
}

# use_pyxis IMAGE WORKDIR, after prepare_step and the mounts.
use_pyxis() {
  local image
  image=$(pyxis_image "$1") || exit
  srun+=(--container-image="$image" --container-workdir="$2" --container-mounts="$mounts")
  before+=(sh -c "$(declare -f prefer_image); prefer_image; exec \"\$@\"" sh)
  # enroot adds the driver only for the first of these, and CUDA only for the second.
  if ((job_gpus)); then
    case ${NVIDIA_VISIBLE_DEVICES:-} in '' | void | none) export NVIDIA_VISIBLE_DEVICES=all ;; esac
    case ${NVIDIA_DRIVER_CAPABILITIES:-} in
      all | *compute*utility* | *utility*compute*) ;;
      *) export NVIDIA_DRIVER_CAPABILITIES=compute,utility${NVIDIA_DRIVER_CAPABILITIES:+,$NVIDIA_DRIVER_CAPABILITIES} ;;
    esac
  fi
}

# use_apptainer IMAGE WORKDIR, likewise.
use_apptainer() {
  before+=(apptainer exec --bind "$mounts" --pwd "$2")
  if ((job_gpus)); then before+=(--nv); fi
  before+=("$1" sh -c "$(declare -f prefer_image); prefer_image; exec \"\$@\"" sh)
}
