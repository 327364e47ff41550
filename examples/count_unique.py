"""Exact deduplication that needs no shared files and only Dask, so it runs on any platform as it is."""

import corpus
from distributed import Client, get_worker


def digests(shard):
    good = [text for text in corpus.texts(shard) if corpus.is_good(text, min_words=20)]
    node = get_worker().name.rsplit("-", 1)[0]
    return node, set(map(corpus.digest, good))


def main():
    client = Client()
    workers = list(client.nthreads())
    shards = [client.submit(digests, shard, workers=[workers[shard % len(workers)]]) for shard in range(24)]
    nodes, seen = zip(*client.gather(shards), strict=True)
    print(f"{len(set().union(*seen))} unique documents, from {len(set(nodes))} nodes")


if __name__ == "__main__":
    main()
