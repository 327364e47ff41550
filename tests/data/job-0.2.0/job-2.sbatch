#!/bin/bash
#SBATCH --job-name=corpus
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --chdir=/srv/day
#SBATCH --output=/srv/day/curator-jobs/corpus-20261228-234634-e25a90/output.log
#SBATCH --open-mode=append
#SBATCH --time=10
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --no-kill

export CURATOR_CLUSTER_DEVICE=cpu
export CURATOR_CLUSTER_WORKERS=2
export CURATOR_CLUSTER_MAX_NODES=3
export CURATOR_CLUSTER_RELEASE_IDLE=5s
export CURATOR_CLUSTER_MODE=dask
export CURATOR_CLUSTER_STAGES='{
  "here": [
    {
      "name": "score",
      "settings": {
        "command": "python steps.py score",
        "mode": "dask"
      }
    }
  ],
  "before": 2,
  "after": []
}'
export CURATOR_CLUSTER_ACTIVATE='export PATH=/srv/day/venv/bin:"$PATH"
. venv/bin/activate'
export CURATOR_CLUSTER_JOB_DIR=/srv/day/curator-jobs/corpus-20261228-234634-e25a90
export CURATOR_CLUSTER_WORKDIR=/srv/day
export CURATOR_CLUSTER_WARN_BEFORE=25s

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
  unset SLURM_CLUSTERS "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SCONTROL_@}" "${!SBATCH_@}"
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

# queue_joiner ATTEMPT: one node like this job's first, for the time that this job has left.
queue_joiner() {
  local job pair name flags=(--nodes=1 --ntasks=1 --no-requeue --export=ALL --job-name="$joiner_name")
  # The id of an array also lists its other parts.
  job=$(slurm scontrol --details show job "$SLURM_JOB_ID") || return
  job=$(awk -v own="JobId=$SLURM_JOB_ID" '/^JobId=/ { keep = $1 == own } keep' <<<"$job")
  for pair in Partition:partition Account:account QOS:qos Reservation:reservation Features:constraint \
    ExcNodeList:exclude WCKey:wckey Network:network MinMemoryNode:mem MinMemoryCPU:mem-per-cpu; do
    if [[ $job =~ [[:space:]]${pair%:*}=([^[:space:]]+) && ${BASH_REMATCH[1]} != @(\(null\)|\**) ]]; then
      flags+=("--${pair#*:}=${BASH_REMATCH[1]}")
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
    flags+=(--time=$(((BASH_REMATCH[1] - $(date +%s)) / 60 + 1)))
  fi

  export CURATOR_CLUSTER_JOIN=$1 CURATOR_CLUSTER_ASKED_BY=$SLURM_JOB_ID
  if [[ ${TMPDIR:-} == *"$SLURM_JOB_ID"* ]]; then unset TMPDIR; fi
  for name in "${!SLURM@}"; do if [[ $name != SLURM_CONF ]]; then unset "$name"; fi; done
  unset {CUDA,ROCR}_VISIBLE_DEVICES GPU_DEVICE_ORDINAL CURATOR_CLUSTER_{BROKER,BATCH_STARTED,WARN_BEFORE}
  touch "$broker/has_queued"
  slurm sbatch --parsable "${flags[@]}" --output="${broker_logs//%/%%}/joiner_%j.log" \
    "$broker/joiner.sbatch" ${joiner_arguments[@]+"${joiner_arguments[@]}"}
}


exit_if_too_late
log_dir=/srv/day/curator-jobs/corpus-20261228-234634-e25a90/logs
prepare_step "$log_dir"
trap : TERM USR1 USR2  # stay for srun, which needs a moment to stop the nodes in order
start_broker "$log_dir"
"${srun[@]}" --no-kill "${before[@]}" bash --norc -c '_entrypoint=("$@"); set --
_start() {
  export CURATOR_CLUSTER_ACTIVATED=$?; trap - EXIT
  [ $CURATOR_CLUSTER_ACTIVATED = 0 ] || echo "curator-cluster: activate exited with code $CURATOR_CLUSTER_ACTIVATED on $HOSTNAME" >&2
  unset CURATOR_CLUSTER_ACTIVATE; exec "${_entrypoint[@]}" <&9 9<&-
}
trap '"'"'trap - EXIT; exit 143'"'"' TERM INT; trap _start EXIT; exec 9<&0
cd "${CURATOR_CLUSTER_WORKDIR:-.}" 2>/dev/null; eval "$CURATOR_CLUSTER_ACTIVATE" </dev/null; _start' activate python3 /srv/day/curator-jobs/corpus-20261228-234634-e25a90/curator_cluster.zip run
status=$?
stop_broker

# srun reports the highest code of any node. The marker has the job's own.
marker=$log_dir/attempts/$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.0/done.json
recorded=$(sed -n 's/^  "exit_code": \([0-9]*\),$/\1/p' "$marker" 2>/dev/null)
status=${recorded:-$status}
if grep -qs '^  "out_of_time": true' "$marker"; then
  if ((${SLURM_RESTART_COUNT:-0} < 3)); then
    echo "curator-cluster: out of time; requeueing" >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "curator-cluster: out of time, and not requeued: slurm.requeue allows 3" >&2
  fi
fi
exit "$status"
