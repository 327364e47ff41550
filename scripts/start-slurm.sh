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

# --- copied by `make scripts` from step.sh broker.sh image.sh container.sh job.sh ---
# One task on each node, which holds all that the job was granted there.

# prepare_step LOGDIR: puts the srun command into the array `srun`, what must stand before the task's
# own command into `before`, and the number of the job's GPUs into `job_gpus`.
prepare_step() {
  local job nodes=$SLURM_JOB_NUM_NODES
  unset SLURM_CLUSTERS "${!SCONTROL_@}" # they would send scontrol to another cluster
  note_outputs
  # The id of an array, or of a heterogeneous job, also lists its other parts.
  job=$(SLURM_TIME_FORMAT=%s scontrol --oneliner --details show job "$SLURM_JOB_ID" |
    grep "^JobId=$SLURM_JOB_ID ") || job=
  # Slurm sets this itself only from 23.02.
  if [[ $job =~ \ EndTime=([0-9]+)\  ]]; then export SLURM_JOB_END_TIME=${BASH_REMATCH[1]}; fi
  # For the bill. Run by hand inside an allocation, this script accounts for its own time only.
  if [[ ${0##*/} == slurm_script && $job =~ \ StartTime=([0-9]+)\  ]]; then
    export CURATOR_CLUSTER_BATCH_STARTED=${BASH_REMATCH[1]}
  fi

  # Sites change srun's defaults, so each one that matters is spelled out. The nodes end each other
  # in good order, so Slurm need not.
  srun=(srun --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --cpu-bind=none)
  srun+=(--export=ALL --kill-on-bad-exit=0 --wait=0)
  hide_from_srun "$job"
  ask_for_gpus "$job"
  if [[ -z ${CURATOR_CLUSTER_JOIN:-} ]]; then note_early_exits "$1"; fi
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

# For `logs`, once Slurm has forgotten the job. In a container, rank 0 could not ask for them.
note_outputs() {
  CURATOR_CLUSTER_BATCH_OUTPUTS=$(readlink "/proc/$$/fd/1" "/proc/$$/fd/2" | grep ^/ | uniq) || true
  export CURATOR_CLUSTER_BATCH_OUTPUTS
}

# srun reads these as if they were flags. They would shrink the step, refuse it or divert its output.
hide_from_srun() {
  local name
  before=(env) # programs read these five, so the task gets them back
  for name in SLURM_{CPUS_PER_{TASK,GPU},GPUS{,_PER_NODE,_PER_TASK}}; do
    if [[ -n ${!name:-} ]]; then before+=("$name=${!name}"); fi
    unset "$name"
  done
  unset "${!SRUN_@}" "${!SLURM_NTASKS@}" "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_BIND@}" "${!SLURM_TRES_@}" \
    SLURM_{NPROCS,GPUS_PER_SOCKET,GPU_BIND,GRES,STEP_GRES,HINT,DISTRIBUTION,DIST_PLANESIZE,HOSTFILE} \
    SLURM_{EXACT,EXCLUSIVE,OVERCOMMIT,IMMEDIATE,DEPENDENCY,TIMELIMIT,CONTAINER,BCAST,SEND_LIBS,TEST_EXEC} \
    SLURM_{LABELIO,STDINMODE,STDOUTMODE,STDERRMODE,REMOTE_CWD,WORKING_DIR}
  # A job that was queued from inside another inherits that one's way to count memory.
  case $1 in
    *' MemPerTres='*) unset SLURM_MEM_PER_{NODE,CPU} ;;
    *' MinMemoryCPU='*) unset SLURM_MEM_PER_{NODE,GPU} ;;
    *' MinMemoryNode=0 '*) unset SLURM_MEM_PER_{NODE,CPU,GPU} ;;
    *' MinMemoryNode='*) unset SLURM_MEM_PER_{CPU,GPU} ;;
  esac
}

# --exclusive grants every GPU to the job, but a step gets only those that it asks for.
ask_for_gpus() {
  local flag=
  read -r job_gpus flag < <(awk -v RS=' ' '
    function gpus(list,  entries, i, sum) {  # as in GRES=gpu:a100:2(IDX:0,3),nic:1(IDX:0)
      gsub(/^[A-Z_]*=|\([^)]*\)/, "", list)
      for (i = split(list, entries, ","); i; i--) if (sub(/^gpu:(.*:)?/, "", entries[i])) sum += entries[i]
      return sum + 0
    }
    /^JOB_GRES=/ { total = gpus($0) }
    /^GRES=/ { each = gpus($0); if (!seen[each]++) kinds++ }
    sub(/^TresPerNode=/, "") {  # a step that names any resource inherits none of the others
      gsub(/gres[:\/]/, "")
      for (i = split($1, asked, ","); i; i--) if (asked[i] !~ /^gpu(:|$)/) others = others "," asked[i]
    }
    END { print total + 0, (!total ? "" : kinds == 1 ? "--gres=gpu:" each others : "--gpus=" total) }' <<<"$1")
  if [[ -z $1 && ${SLURM_GPUS_ON_NODE:-0} -gt 0 ]]; then # scontrol did not answer
    job_gpus=$((SLURM_GPUS_ON_NODE * SLURM_JOB_NUM_NODES)) flag=--gres=gpu:$SLURM_GPUS_ON_NODE
  fi
  if [[ -n $flag ]]; then srun+=("$flag"); fi
}

# Slurm runs a task's epilog outside any container, even if that never started. Ours leaves a note
# for the other nodes, which would otherwise wait for this one until --start-timeout.
note_early_exits() {
  local epilog=$1/task-epilog.sh
  mkdir -p "$1" 2>/dev/null && [[ -w $1 ]] || return 0 # the entrypoint says what is wrong there
  cat >"$epilog.$$" <<'EPILOG' || return 0
#!/bin/sh
attempt=${0%/*}/attempts/$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.$SLURM_STEP_ID
if [ ! -e "$attempt/done.json" ] && ! grep -Eqs '^  "phase": "(running|stopping|ended)"' "$attempt/state.json"; then
  mkdir -p "$attempt" && touch "$attempt/exited_$SLURM_NODEID"
fi
# The job has its verdict, but a node that is frozen or out of reach may keep the step alive.
if [ -e "$attempt/cut_short" ]; then scontrol update StepId="$SLURM_JOB_ID.$SLURM_STEP_ID" TimeLimit=1; fi
if [ -n "$SLURM_TASK_EPILOG" ]; then exec "$SLURM_TASK_EPILOG"; fi
EPILOG
  chmod +x "$epilog.$$" && mv "$epilog.$$" "$epilog" || return 0
  if [[ -x $epilog ]]; then srun+=(--task-epilog="$epilog"); fi
}

# Makes rank 0's calls to Slurm, because a container has no sbatch or scontrol. A further node, a joiner, is
# a job of its own that runs this same script with CURATOR_CLUSTER_JOIN set.

# A joiner whose job has ended while it was queued need not start a container to find that out.
exit_if_too_late() {
  if [[ -z ${CURATOR_CLUSTER_ASKED_BY:-} ]]; then return; fi
  case $(slurm squeue --noheader --jobs="$CURATOR_CLUSTER_ASKED_BY" --format=%T 2>&1) in
    '' | *'Invalid job id'* | PENDING | COMPLETING)
      echo "curator-cluster: job $CURATOR_CLUSTER_ASKED_BY has ended, so it no longer needs this node." >&2
      exit 0
      ;;
  esac
  unset CURATOR_CLUSTER_ASKED_BY
}

# Slurm's commands read these variables as if they were flags.
slurm() (
  unset SLURM_CLUSTERS "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SCONTROL_@}" "${!SBATCH_@}" "${!SINFO_@}"
  SLURM_TIME_FORMAT=%s exec "$@"
)

# start_broker LOGDIR [the script's arguments]
start_broker() {
  unset CURATOR_CLUSTER_BROKER
  joiner_name=curator-joiner-$SLURM_JOB_ID-$$ broker_logs=$1 broker=$1/.broker-$SLURM_JOB_ID-$$ broker_pid=
  shift
  joiner_arguments=("$@")
  if [[ -n ${CURATOR_CLUSTER_JOIN:-} ]] || ! mkdir -m 700 "$broker" 2>/dev/null; then return 0; fi
  export CURATOR_CLUSTER_BROKER=${broker##*/}
  # sbatch reads no #SBATCH line after the first command. Those describe the first allocation.
  (umask 077 && sed '1a :' "$0" >"$broker/joiner.sbatch") 2>/dev/null || true
  take_calls </dev/null >/dev/null 2>&1 &
  broker_pid=$!
}

take_calls() {
  local question verb argument quiet=0
  set +eu
  trap '' USR1 USR2
  trap 'kill $! 2>/dev/null; exit' TERM
  while kill -0 $$; do
    for question in "$broker"/*.ask; do
      { read -r verb && IFS= read -r argument; } <"$question" || continue
      rm -f "$question"
      answer "$verb" "$argument" >"$broker/.answer" && mv "$broker/.answer" "${question%.ask}.answer"
      quiet=0
    done
    if ((quiet++ < 40)); then sleep 0.05; else sleep 0.25; fi & # one call is often followed by another
    wait $!
  done
}

stop_broker() {
  if [[ -z $broker_pid ]]; then return; fi
  kill "$broker_pid" 2>/dev/null || true
  wait "$broker_pid" 2>/dev/null || true
  if [[ -e $broker/has_queued ]]; then answer end >/dev/null; fi
  rm -rf "$broker"
}

# answer VERB [ARGUMENT]: prints what Slurm says, and its exit code as the last line.
answer() {
  local code=0
  case $1 in
    show) slurm scontrol --oneliner --details show job "$SLURM_JOB_ID" ;;
    site) slurm scontrol show config | grep '^SchedulerParameters' ;;
    keep) (cd "$broker" && slurm scontrol update JobId="$SLURM_JOB_ID" NodeList="$2" && rm -f slurm_job_*_resize.*sh) ;;
    queue) (queue_joiner "$2") ;;
    list) list_joiners ;;
    cancel) if list_joiners | grep "^$((10#${2//[!0-9]/})) " >/dev/null; then slurm scancel "${2//[!0-9]/}"; fi ;;
    end) end_joiners ;;
    *) false ;;
  esac 2>&1 || code=$?
  printf '\n%s\n' "$code"
}

list_joiners() { slurm squeue --noheader --all --user="$UID" --name="$joiner_name" --format='%i %T'; }

# Those that run have been told to stop. The shortest time limit ends one that is frozen.
end_joiners() {
  local id state
  list_joiners | while read -r id state; do
    case $state in
      RUNNING) slurm scontrol update JobId="$id" TimeLimit=1 ;;
      COMPLETING) ;;
      *) slurm scancel "$id" ;;
    esac || true
  done
}

# The constraint [rack1|rack2] keeps all nodes in one rack. So a joiner needs the one that this node is in.
with_our_choice() {
  local features choice
  if [[ $1 =~ \[([^]*\&]+)\] ]]; then
    features=$(slurm sinfo --all --noheader --Node --nodes="$SLURMD_NODENAME" --format=%b | head -n 1)
    for choice in ${BASH_REMATCH[1]//|/ }; do
      if [[ ,$features, == *",$choice,"* ]]; then
        printf '%s' "${1/"${BASH_REMATCH[0]}"/$choice}"
        return
      fi
    done
  fi
  printf '%s' "$1"
}

# queue_joiner ATTEMPT: one node like this job's first, for the time that this job has left.
queue_joiner() {
  local job pair name value flags=(--nodes=1 --ntasks=1 --no-requeue --export=ALL --job-name="$joiner_name")
  # The id of an array also lists its other parts.
  job=$(slurm scontrol --details show job "$SLURM_JOB_ID") || return
  job=$(awk -v own="JobId=$SLURM_JOB_ID" '/^JobId=/ { keep = $1 == own } keep' <<<"$job")
  for pair in Partition:partition Account:account QOS:qos Reservation:reservation Features:constraint \
    ExcNodeList:exclude WCKey:wckey Network:network MinMemoryNode:mem MinMemoryCPU:mem-per-cpu; do
    if [[ $job =~ [[:space:]]${pair%:*}=([^[:space:]]+) && ${BASH_REMATCH[1]} != @(\(null\)|\**) ]]; then
      value=${BASH_REMATCH[1]}
      if [[ $pair == Features:* ]]; then value=$(with_our_choice "$value"); fi
      flags+=("--${pair#*:}=$value")
    fi
  done
  if [[ $job =~ \ Comment=([^$'\n']*[^[:space:]]) ]]; then flags+=(--comment="${BASH_REMATCH[1]}"); fi
  if [[ $job =~ \ MemPerTres=[^[:space:]]*[:=]([0-9]+) ]]; then
    for name in "${!flags[@]}"; do if [[ ${flags[name]} == --mem* ]]; then unset 'flags[name]'; fi; done
    flags+=(--mem-per-gpu="${BASH_REMATCH[1]}")
  fi
  if [[ $job =~ \ GRES=([^[:space:]]+) ]]; then # as in gpu:a100:2(IDX:0,3),nic(CNT:1)
    flags+=(--gres="$(sed 's/(CNT:\([^)]*\))/:\1/g; s/([^)]*)//g' <<<"${BASH_REMATCH[1]}")")
  fi
  if [[ $job =~ \ (OverSubscribe=NO|Exclusive=NODE)\  ]]; then
    flags+=(--exclusive)
    if [[ $job =~ \ MinCPUsNode=([0-9]+) ]]; then flags+=(--mincpus="${BASH_REMATCH[1]}"); fi
  else
    flags+=(--cpus-per-task="${SLURM_JOB_CPUS_PER_NODE%%[!0-9]*}")
  fi
  if [[ $job != *' TimeLimit=UNLIMITED '* && $job =~ \ EndTime=([0-9]+)\  ]]; then
    flags+=(--time=$(((BASH_REMATCH[1] - $(date +%s) + 59) / 60)))
  fi

  export CURATOR_CLUSTER_JOIN=$1 CURATOR_CLUSTER_ASKED_BY=$SLURM_JOB_ID
  if [[ ${TMPDIR:-} == *"$SLURM_JOB_ID"* ]]; then unset TMPDIR; fi
  for name in "${!SLURM@}"; do if [[ $name != SLURM_CONF ]]; then unset "$name"; fi; done
  unset {CUDA,ROCR}_VISIBLE_DEVICES GPU_DEVICE_ORDINAL CURATOR_CLUSTER_{BROKER,BATCH_STARTED,WARN_BEFORE}
  touch "$broker/has_queued"
  slurm sbatch --parsable "${flags[@]}" --output="${broker_logs//%/%%}/joiner_%j.log" \
    "$broker/joiner.sbatch" ${joiner_arguments[@]+"${joiner_arguments[@]}"}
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

# The container around each task: its image, its mounts and the GPU driver.

mounts= # SOURCE:TARGET[:FLAGS],...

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

# --- end of the copy ---

start_job "$@"
