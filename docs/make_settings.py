"""Prints docs/settings.md from the declarations in curator_cluster/settings. Run it with `make docs`."""

from curator_cluster import settings, text
from curator_cluster.settings import values, variables

HEAD = f"""\
# Settings

<!-- Made by `make docs` from curator_cluster/settings. -->

Each setting is a flag of `run`, an environment variable, and a key under `cluster:` in a job file. For example,
`--memory-limit` is also `{variables.PREFIX}MEMORY_LIMIT` and `memory_limit`. Some settings have a second variable,
such as NeMo Curator's name for them. The flag overrides the `{variables.PREFIX}` variable, which overrides the second
variable. `curator-cluster run --dry-run` prints each value and where it came from.

| Flag | Second variable | Default | Meaning |
|---|---|---|---|"""

TAIL = f"""
## Values

Spaces, a trailing CR and leftover quotes are dropped, and an empty value counts as unset. Choices and units take any
letter case. If a value is wrong or ambiguous, the job says what is allowed and exits with code 2.

| Kind | Forms | Limit |
|---|---|---|
| size | `72GiB`, `72 gb`, `0.9`, `90%`, `0`. `GB` and `G` are 10^9 bytes, as in Dask. A bare number below 2^20, \
such as `72`, is refused | 1 MiB to {text.size(values.LARGEST_SIZE)} |
| time | `90`, `90s`, `15m`, `2h`, `1:30:00` | {values.LONGEST_TIME // 86400} days |
| path | `$LOCAL/$USER`, `${{SLURM_JOB_ID}}`, `~`. Each node expands it in the job's environment, \
and a variable that is not set \
is an error. `$$` is a dollar sign. `submit` expands the job's directory itself | |
| switch | `true`, `on`, `yes`, `1`, and their opposites; the flag alone means on | |
| list | separated by commas, or the flag given again | |
| any | | {settings.LONGEST_VALUE:,} characters |

Dask's own configuration, such as `DASK_DISTRIBUTED__WORKER__MEMORY__SPILL`, applies as usual. Dask's settings for TLS
keys, ciphers and the highest TLS version are ignored, because the job has [its own certificate](security.md)."""

if __name__ == "__main__":
    print(HEAD)
    for setting in settings.SETTINGS.values():
        alias, default = f"`{setting.alias}`" if setting.alias else "", setting.shown_default.replace("<", "\\<")
        print(f"| `{setting.flag}` | {alias} | {default} | {setting.help} |")
    print(TAIL)
