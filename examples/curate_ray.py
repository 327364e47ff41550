"""A NeMo Curator 1.x pipeline: read JSONL, keep the documents that are long enough, and write them.

    curator-cluster run --engine ray -- python examples/curate_ray.py --input my-shards --output curated

Nothing here knows of curator-cluster. With no --input, it first makes a small corpus.
"""

import argparse
from pathlib import Path

import corpus
from nemo_curator.backends.ray_data import RayDataExecutor
from nemo_curator.backends.xenna import XennaExecutor
from nemo_curator.core.client import SlurmRayClient
from nemo_curator.pipeline import Pipeline
from nemo_curator.stages.text.filters import ScoreFilter
from nemo_curator.stages.text.filters.heuristic import WordCountFilter
from nemo_curator.stages.text.io.reader import JsonlReader
from nemo_curator.stages.text.io.writer import JsonlWriter

EXECUTORS = {"xenna": XennaExecutor, "ray-data": RayDataExecutor}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--input", type=Path, help="a folder of .jsonl files with a field `text`")
    parser.add_argument("--output", type=Path, default=Path("curated"), help="a folder that is new or empty")
    parser.add_argument("--shards", type=int, default=8, help="how many to make, with no --input")
    parser.add_argument("--executor", choices=EXECUTORS, default="xenna")
    arguments = parser.parse_args()
    if any(arguments.output.glob("*")):  # NeMo Curator would write beside the files of an earlier run
        parser.error(f"{arguments.output} is not empty: remove it, or give another --output")

    # In a job of curator-cluster, RAY_ADDRESS is set, and then this client starts and stops nothing.
    with SlurmRayClient():
        shards = arguments.input or arguments.output.with_name(f"{arguments.output.name}-input")
        for index in range(0 if arguments.input else arguments.shards):
            corpus.generate(index, shards)
        pipeline = Pipeline(name="long-enough")
        pipeline.add_stage(JsonlReader(file_paths=str(shards.absolute()), files_per_partition=1))
        pipeline.add_stage(ScoreFilter(WordCountFilter(min_words=50)))
        pipeline.add_stage(JsonlWriter(str(arguments.output.absolute())))
        pipeline.run(EXECUTORS[arguments.executor]())

    kept = sum(len(path.read_bytes().splitlines()) for path in arguments.output.glob("*.jsonl"))
    print(f"kept {kept} documents in {arguments.output}")


if __name__ == "__main__":
    main()
