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

if [[ -n ${CURATOR_CLUSTER_PYTHON:-} ]]; then
  exec "$CURATOR_CLUSTER_PYTHON" -m curator_cluster run "$@"
fi
if command -v curator-cluster >/dev/null; then
  exec curator-cluster run "$@"
fi

# In a checkout, use its own environment; failing that its source, which needs only libraries that a
# Dask image has already.
checkout=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
if [[ -d $checkout/curator_cluster ]]; then
  export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$checkout
fi
for python in python3 python "$checkout/.venv/bin/python"; do
  if "$python" -c 'import click, cryptography, curator_cluster, distributed' 2>/dev/null; then
    exec "$python" -m curator_cluster run "$@"
  fi
done

echo "curator-cluster: not installed on $HOSTNAME. Run 'pip install .' in its checkout, build an image" \
  "from container/Dockerfile, or set CURATOR_CLUSTER_PYTHON to a Python that has it." >&2
exit 2
