#!/bin/sh
# install.sh SOURCE [EXTRAS]: installs curator-cluster beside the Dask that is there, without moving it.
set -eu
umask 022
python=python3

takes_packages='
import os, sys, sysconfig, pip
sys.exit(sys.prefix == sys.base_prefix and os.path.exists(sysconfig.get_path("stdlib") + "/EXTERNALLY-MANAGED"))'
if ! "$python" -c "$takes_packages" 2>/dev/null; then
  "$python" -m venv --system-site-packages /opt/curator-cluster
  python=/opt/curator-cluster/bin/python
fi

# If these cannot stay as they are, pip stops and says why.
pins=$(mktemp)
"$python" -m pip list --format=freeze | grep -iE '^(dask|distributed|rapids.dask.dependency|numpy|pandas|pyarrow)==' >"$pins" || true
"$python" -m pip install --no-cache-dir --constraint "$pins" "$1${2:+[$2]}"
rm "$pins"

# NumPy's wheels need it, and a minimal Debian has none.
if ! "$python" -c 'import ctypes; ctypes.CDLL("libstdc++.so.6")' 2>/dev/null; then
  { apt-get update && apt-get install -y --no-install-recommends libstdc++6; } ||
    echo "warning: this image lacks libstdc++, so NumPy and pandas will not load: add it to the base" >&2
fi
