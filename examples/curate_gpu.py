"""curate.py on GPUs, with dask_cudf: filter JSONL shards by length, drop exact duplicates, write Parquet.

    curator-cluster run --device gpu -- python examples/curate_gpu.py --input my-shards/

It needs the cuda12 or cuda13 extra.
"""

import argparse
import os
from pathlib import Path

import corpus
import dask_cudf
from distributed import Client


def keep_long(frame, min_words):
    frame = frame.assign(words=frame["text"].str.token_count())
    frame = frame[frame["words"] >= min_words]
    return frame.assign(digest=frame["text"].hash_values(method="md5"))


def keep_first(frame):
    return frame.sort_values("id").drop_duplicates("digest").drop(columns="digest")


def main():
    job_dir = Path(os.environ.get("JOB_DIR", "."))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input", type=Path, help="a folder of .jsonl files with the fields id and text")
    parser.add_argument("--output", type=Path, default=job_dir / "curated")
    parser.add_argument("--min-words", type=int, default=20)
    parser.add_argument("--scheduler-file", help="left out, the cluster that this runs in")
    parser.add_argument("--device", help="accepted, as NeMo Curator's scripts pass it")
    args = parser.parse_args()

    client = Client(scheduler_file=args.scheduler_file)
    if args.input:
        shards = sorted(args.input.glob("*.jsonl"))
    else:
        shards = client.gather(client.map(corpus.generate, range(24), folder=job_dir / "corpus"))
    documents = dask_cudf.read_json(list(map(str, shards)), lines=True)
    long = documents.map_partitions(keep_long, args.min_words)
    unique = long.shuffle("digest").map_partitions(keep_first).persist()
    unique.to_parquet(str(args.output), write_index=False)
    print(f"read {len(documents)} documents; {len(unique)} are long enough and unique")


if __name__ == "__main__":
    main()
