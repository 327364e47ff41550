# shellcheck shell=bash disable=SC2034 # job_gpus is for container.sh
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
