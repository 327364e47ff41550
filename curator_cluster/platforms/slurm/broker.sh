# shellcheck shell=bash disable=SC2154 # a caller may set broker, broker_logs and joiner_name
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
