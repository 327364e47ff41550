# shellcheck shell=bash disable=SC2154 # job_gpus comes from prepare_step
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
