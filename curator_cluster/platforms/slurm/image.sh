# shellcheck shell=sh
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
