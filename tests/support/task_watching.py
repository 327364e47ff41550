"""A script with failing tasks, and a filter for our own lines."""

import textwrap

# `load` treats the shard whose name has the word in it as that word says.
SHARDS = """
    import ctypes, logging, time
    from pathlib import Path

    def make(**odd):
        Path("in").mkdir(exist_ok=True)
        for number in range(12):
            word = {index: word for word, index in odd.items()}.get(number, "part")
            Path(f"in/{number:02}-{word}.jsonl").write_text('{"a": 1}\\n' * 3 + '{"a": ' * (word == "corrupt"))
        return sorted(str(path) for path in Path("in").resolve().iterdir())

    def spin():
        ctypes.PyDLL(None).sleep(9999)

    def load(path, out="/data/out"):
        time.sleep(0.1)
        if "hanging" in path:
            hold()
        if "locked" in path:
            spin()
        if "aborting" in path:
            os.abort()
        if "exiting" in path:
            sys.exit(3)
        kept = []
        while "greedy" in path:
            kept.append(b"x" * 10**7)
            time.sleep(0.01)
        return [json.loads(line) for line in open(path)]

    client = Client()
"""


def shards(body):
    return textwrap.dedent(SHARDS) + textwrap.dedent(body)


def ours(output):
    return "\n".join(line for line in output.splitlines() if line.startswith("curator-cluster: "))
