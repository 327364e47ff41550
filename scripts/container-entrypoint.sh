#!/usr/bin/env bash
# Runs once on each node, inside the container if there is one. It needs no neighbouring file.
#
#   container-entrypoint.sh [FLAGS] [-- COMMAND...]    the same as: curator-cluster run ...
set -eu

# pyxis runs an image's ENTRYPOINT as a wrapper around `sh -c ...`, and expects it to exec that. So a
# shell, or our own program, runs as it is and starts no cluster, unless it comes after `--`.
case ${1:-} in
  sh | bash | */sh | */bash | curator-cluster | *container-entrypoint.sh) exec "$@" ;;
esac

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
prefer_image

if [[ -n ${CURATOR_CLUSTER_PYTHON:-} ]]; then
  exec "$CURATOR_CLUSTER_PYTHON" -m curator_cluster run "$@"
fi
if PATH=${image_path:-$PATH} command -v curator-cluster >/dev/null; then
  exec curator-cluster run "$@"
fi

# In a checkout, use its own environment; failing that its source, which needs only libraries that a
# Dask image has already.
checkout=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
if [[ -d $checkout/curator_cluster ]]; then
  export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$checkout
fi
for python in python3 python "$checkout/.venv/bin/python"; do
  if "$python" -c 'import click, cryptography, curator_cluster, psutil' 2>/dev/null; then
    exec "$python" -m curator_cluster run "$@"
  fi
done

echo "curator-cluster: not installed on $HOSTNAME. Run 'pip install .' in its checkout, build an image" \
  "from container/Dockerfile, or set CURATOR_CLUSTER_PYTHON to a Python that has it." >&2
exit 2
