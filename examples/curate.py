"""Filter JSONL shards by quality, drop exact duplicates, and write Parquet.

    curator-cluster run -- python examples/curate.py                       on a corpus that it generates
    curator-cluster run -- python examples/curate.py --input my-shards/ --output curated/

Each line of a shard is a JSON object with a `text` field. The output has the columns id, text, words
and host (the node that read the document), and `_summary.json` has the counts.
"""

import argparse
import json
import os
import socket
import sys
from pathlib import Path

import corpus
import dask
import dask.dataframe as dd
import pandas as pd
from distributed import Client

COLUMNS = {"id": "string", "text": "string", "words": "int64", "host": "string"}


def read(shard, field):
    rows = [(key, text, len(text.split()), socket.gethostname()) for key, text in corpus.read(shard, field)]
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)


def keep_good(frame, min_words):
    good = [corpus.is_good(text, min_words) for text in frame["text"]]
    kept = frame.loc[pd.Series(good, index=frame.index, dtype=bool)]
    return kept.assign(digest=pd.Series(map(corpus.digest, kept["text"]), index=kept.index, dtype="string"))


def keep_first(frame):
    return frame.sort_values("id").drop_duplicates("digest").drop(columns="digest")


def main():
    args = arguments().parse_args()
    client = Client(scheduler_file=args.scheduler_file)
    shards = find_shards(args, client)
    documents = dd.from_map(read, shards, field=args.text_field, meta=COLUMNS).persist()
    good = documents.map_partitions(keep_good, args.min_words, meta={**COLUMNS, "digest": "string"}).persist()
    unique = good.shuffle("digest").map_partitions(keep_first, meta=COLUMNS)
    try:
        hosts, passed = dask.compute(documents["host"].value_counts(), good.shape[0])
        unique.to_parquet(args.output, write_index=False)
    except corpus.BadShard as error:
        sys.exit(str(error))
    kept = len(dd.read_parquet(args.output))
    counts = {"read": int(hosts.sum()), "passed": int(passed), "kept": int(kept), "hosts": sorted(hosts.index)}
    (args.output / "_summary.json").write_text(json.dumps(counts))
    print("read {read} documents; {passed} passed the filter; {kept} are unique".format(**counts))
    print(f"tasks ran on {', '.join(counts['hosts'])}; Parquet is in {args.output}")


def arguments():
    job_dir = Path(os.environ.get("JOB_DIR", "."))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input", type=Path, help="a .jsonl or .jsonl.gz file, or a folder of them")
    parser.add_argument("--output", type=Path, default=job_dir / "curated")
    parser.add_argument("--text-field", default="text")
    parser.add_argument("--min-words", type=int, default=20)
    parser.add_argument("--shards", type=int, default=24, help="how many to generate, with no --input")
    parser.add_argument("--scheduler-file", help="left out, the cluster that this runs in")
    parser.add_argument("--device", help="accepted, as NeMo Curator's scripts pass it")
    parser.set_defaults(generated=job_dir / "corpus")
    return parser


def find_shards(args, client):
    """Check the input and the output. Only an earlier result of this script is ever replaced."""
    if args.output.exists() and any(args.output.iterdir()) and not (args.output / "_summary.json").exists():
        sys.exit(f"{args.output} holds other files: choose an empty --output")
    if args.input is None:
        shards = client.gather(client.map(corpus.generate, range(args.shards), folder=args.generated, pure=False))
    else:
        files = sorted(args.input.rglob("*")) if args.input.is_dir() else [args.input]
        shards = [f for f in files if f.is_file() and (f == args.input or f.name.lower().endswith(corpus.ENDINGS))]
    if not shards:
        sys.exit(f"{args.input} has no .jsonl or .jsonl.gz files")
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "_summary.json").write_text("{}")
    for old in args.output.glob("part.*.parquet"):
        old.unlink()
    return shards


if __name__ == "__main__":
    main()
