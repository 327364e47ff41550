"""Filter JSONL shards, remove near-duplicates, and score what is left. Run again, it does only what has changed.

    curator-cluster submit examples/jobs/pipeline.yaml --wait     a stage of the job for each step
    curator-cluster run -- python examples/pipeline.py            all three, with cc.stage

Each step reads the folder that the one before has written under --work: filtered, unique and scored. Both
--input and --work may be URLs, such as s3://corpora/raw.
"""

import argparse
import collections
import functools
import hashlib
import json
import math
import os
import sys
import zlib
from pathlib import Path

import corpus
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
from distributed import Client

import curator_cluster as cc

BANDS, ROWS = 20, 6  # texts that share 80% of their phrases meet in some band 998 times in 1000
PRIME = 2**31 - 1


# Filter


def keep_good(source, target, min_words):
    documents = list(corpus.read(source, "text"))
    good = [(key, text) for key, text in documents if corpus.is_good(text, min_words)]
    pd.DataFrame(good, columns=["id", "text"], dtype="string").to_parquet(target)
    return {"read": len(documents), "kept": len(good)}


def filter_step(args):
    function = functools.partial(keep_good, min_words=args.min_words)
    inputs = args.input or generate(f"{args.work}/corpus", args.shards)
    # After another --min-words or an edit to corpus.is_good, every shard is filtered again.
    result = cc.map_shards(
        function, inputs, f"{args.work}/filtered", suffix=".parquet", max_failed=args.max_failed, orphans=args.orphans
    )
    print("filter: {kept} of {read} documents are good".format_map(collections.Counter(result.counters)))


# Near-duplicates, by MinHash


def buckets(shard, folder):
    """A row for each document and band. Documents that are much alike share a bucket."""
    factors, offsets = np.random.RandomState(0).randint(1, PRIME, (2, BANDS * ROWS, 1), dtype="int64")
    rows = []
    for number, text in enumerate(pd.read_parquet(f"{folder}/{shard}")["text"]):
        words = text.lower().split()
        phrases = [zlib.crc32(" ".join(words[i : i + 5]).encode()) % PRIME for i in range(max(1, len(words) - 4))]
        signature = ((factors * np.array(phrases) + offsets) % PRIME).min(axis=1)
        for band in signature.reshape(BANDS, ROWS):
            bucket = hashlib.blake2b(band.tobytes(), digest_size=7).digest()
            rows.append((int.from_bytes(bucket, "big"), shard, number))
    return pd.DataFrame(rows, columns=["bucket", "shard", "row"]).astype(BUCKETS)


BUCKETS = {"bucket": "int64", "shard": "string", "row": "int64"}


def all_but_the_first(frame):
    frame = frame.sort_values(["shard", "row"])
    return frame[frame.duplicated("bucket")]


def drop(source, target, rows, path):
    """The path of a copy from a bucket ends with the bucket's name and the object's."""
    frame, doomed = pd.read_parquet(source), rows.get(str(source).partition(f"{path}/")[2], [])
    frame.drop(index=doomed).to_parquet(target, index=False)
    return {"kept": len(frame) - len(doomed), "dropped": len(doomed)}


def dedup_step(args):
    files, path = fsspec.url_to_fs(folder := f"{args.work}/filtered")
    names = (one.removeprefix(f"{path}/") for one in files.find(path))
    shards = sorted(name for name in names if name.endswith(".parquet") and not name.startswith(".shards/"))
    if not shards:
        sys.exit(f"{folder} has no shards: run the filter step first, with the same --work")
    together = dd.from_map(buckets, shards, folder=folder, meta=BUCKETS).shuffle("bucket")
    copies = together.map_partitions(all_but_the_first, meta=BUCKETS)[["shard", "row"]].drop_duplicates().compute()
    rows = {shard: sorted(group.tolist()) for shard, group in copies.groupby("shard")["row"]}
    # A new shard changes `rows`, so this cheap step is done again for all. Most come out byte for byte as they were,
    # and the scorer skips those.
    function = functools.partial(drop, rows=rows, path=path)
    result = cc.map_shards(function, folder, f"{args.work}/unique", redo_limit=None)
    print("dedup: {dropped} near-duplicates dropped, and {kept} documents kept".format(**result.counters))


# Score


class Scorer:
    """Each worker gets one copy of this object for all its shards, and so loads the model once."""

    model = None

    def __call__(self, source, target):
        is_first = self.model is None
        if is_first:
            self.model = load_model()
        frame = pd.read_parquet(source)
        frame.assign(score=[self.model(text) for text in frame["text"]]).to_parquet(target, index=False)
        return {"scored": len(frame), "model loads": is_first}


def load_model():
    """A small language model: the mean log-probability of a text's letter triples. Load your classifier here."""

    def triples(text):
        return [text[i : i + 3] for i in range(len(text) - 2)] or [text]

    seen = collections.Counter(triple for text in corpus.texts(0)[:350] for triple in triples(text))
    total = seen.total() + len(seen)
    return lambda text: float(np.mean([math.log((seen[triple] + 1) / total) for triple in triples(text)]))


def score_step(args):
    result = cc.map_shards(Scorer(), f"{args.work}/unique", f"{args.work}/scored")
    print("score: {scored} documents, with {model loads} loads of the model".format(**result.counters))
    print(f"Parquet is in {args.work}/scored")


def generate(folder, shards):
    """Each shard has 50 documents that the others have too, with another last line."""
    files, path = fsspec.url_to_fs(folder, file={"auto_mkdir": True})
    made = int(files.cat_file(f"{path}.count")) if files.exists(f"{path}.count") else 0
    for index in range(made, shards):  # so a shard that was taken down stays away
        texts = [f"{text} Page {index}." for text in corpus.texts(index)]
        lines = [json.dumps({"id": f"{index}-{n}", "text": text}) + "\n" for n, text in enumerate(texts)]
        files.pipe_file(f"{path}/shard-{index:04}.jsonl", "".join(lines).encode())
    files.pipe_file(f"{path}.count", str(max(made, shards)).encode())
    return folder


def main():
    steps = {"filter": filter_step, "dedup": dedup_step, "score": score_step}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", nargs="?", choices=steps, help="left out, all three")
    parser.add_argument("--input", default=os.environ.get("INPUT"), help="a folder or a pattern; also $INPUT")
    parser.add_argument("--work", default=os.environ.get("WORK") or os.environ.get("JOB_DIR", "."))
    parser.add_argument("--min-words", type=int, default=os.environ.get("MIN_WORDS") or 20, help="also $MIN_WORDS")
    parser.add_argument(
        "--max-failed",
        type=int,
        default=os.environ.get("MAX_FAILED") or 0,
        help="inputs that may be bad; also $MAX_FAILED",
    )
    parser.add_argument(
        "--orphans",
        default=os.environ.get("ORPHANS") or None,
        help="keep or remove, once an input is gone; also $ORPHANS",
    )
    parser.add_argument("--shards", type=int, default=24, help="how many to generate, with no --input")
    args = parser.parse_args()
    # So that a shard has one path, in the shuffle and in map_shards:
    args.work = args.work.rstrip("/") if "://" in args.work else str(Path(args.work).expanduser().resolve())
    with Client():
        if args.step:
            steps[args.step](args)
            return
        filter_step(args)
        cc.stage("dedup", threads=2)
        dedup_step(args)
        cc.stage("score", workers=1)
        score_step(args)


if __name__ == "__main__":
    main()
