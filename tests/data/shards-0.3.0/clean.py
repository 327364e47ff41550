import sys

import curator_cluster as cc

SEPARATOR = "-"


def clean(source, target, audit):
    text = source.read_text()
    if text == "bad":
        raise ValueError("a bad shard")
    target.write_text(SEPARATOR.join(text))
    audit.write_text(source.name)
    return {"letters": len(text)}


options = {"side": {"audit": "audit"}, "orphans": "remove", "retries": 0, "max_failed": 1}
result = cc.map_shards(clean, "in", "out", **options, dry_run="--dry-run" in sys.argv)
print("to do:", [shard.name for shard in result.todo])
