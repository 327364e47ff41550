"""Copies the shared shell functions into the scripts in scripts/. Run it with `make scripts`.

Slurm runs a copy of a job script, and users copy them too, so none can read a neighbouring file.
"""

import re
from pathlib import Path

from curator_cluster.platforms.slurm.batch_script import shell_functions

SCRIPTS = Path(__file__).parents[1] / "scripts"
BLOCK = re.compile(
    r"^(# --- copied by `make scripts` from ([\w. ]+?) ---\n).*?^(# --- end of the copy ---\n)", re.M | re.S
)


def assembled(script: Path) -> str:
    return BLOCK.sub(lambda found: found[1] + shell_functions(*found[2].split()) + found[3], script.read_text())


if __name__ == "__main__":
    for path in SCRIPTS.glob("*.sh"):
        path.write_text(assembled(path))
