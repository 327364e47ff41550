"""The job scripts, for users who installed the package and have no checkout."""

from __future__ import annotations

from pathlib import Path

import curator_cluster
from curator_cluster import files
from curator_cluster.errors import BadInput
from curator_cluster.slurm import library


def copy_to(folder: Path) -> list[Path]:
    package = Path(curator_cluster.__file__).parent
    home = package / "scripts" if (package / "scripts").is_dir() else package.parent / "scripts"
    copies = {folder / script.name: script.read_bytes() for script in sorted(home.glob("*.sh"))}
    copies[folder / library.NAME] = library.FILE.read_bytes()
    try:
        for path, content in copies.items():
            if path.exists() and path.read_bytes() != content:
                raise BadInput(f"{path} exists and differs from this release's: move it, or name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in copies.items():
            files.publish(path, content, mode=0o755)
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}.") from None
    return list(copies)
