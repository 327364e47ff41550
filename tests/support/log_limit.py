"""A script that floods a log, and a check of what the log keeps."""

import re

LIMIT = 2 * 2**20
CUT = re.compile(rb"\n--- +([\d,]+) bytes were cut here, to keep this log within --log-limit ---\n")
FLOOD = """
    def flood(name):
        print("first of", name)
        for number in range(8000):
            print(number, "x" * 1000)
        print("last of", name)
    client = Client()
    client.run(flood, "one")
    print("flooded", flush=True)
    hold(os.environ["GO"])
    client.run(flood, "two")
"""


def holds_both_ends(path):
    content = path.read_bytes()
    assert len(content) <= LIMIT
    start, _, end = CUT.split(content)
    assert b"first of one" in start
    assert b"7999 x" in end
    assert b"last of two" in end
    return content
