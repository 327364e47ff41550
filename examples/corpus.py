"""Reading, judging and generating documents. The workers import this from beside curate.py."""

import codecs
import gzip
import hashlib
import io
import json
import random

ENDINGS = (".jsonl", ".jsonl.gz", ".ndjson", ".json")
WORDS = "river stone light garden window market letter winter bridge paper music harbour lantern meadow"


class BadShard(Exception):
    pass


def read(shard, field):
    """Yield each document's id and text."""
    with (gzip.open if shard.name.lower().endswith(".gz") else open)(shard, "rb") as raw:
        wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        number = 0
        try:
            for number, line in enumerate(io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig"), 1):
                if line.strip():
                    record = json.loads(line)
                    if not isinstance(record, dict) or not isinstance(record.get(field, 0), str | None):
                        raise ValueError(f"no text in a field {field!r}; see --text-field")
                    yield str(record.get("id", f"{shard.name}:{number}")), record[field] or ""
        except UnicodeError:
            raise BadShard(f"{shard} is not UTF-8 after line {number}: convert it, as with iconv") from None
        except ValueError as error:
            raise BadShard(f"{shard}, line {number}: expected one JSON object ({error})") from None


def is_good(text, min_words):
    """Long enough, mostly letters, and not one phrase repeated."""
    words = text.split()
    letters = sum(map(str.isalpha, text))
    return len(words) >= min_words and letters >= 0.6 * len(text) and len(set(words)) >= min(5, min_words)


def digest(text):
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def texts(index):
    """A shard of 500 documents: 350 of its own, 50 that every shard has, and 100 of poor quality."""

    def prose(seed):
        return f"Note {seed}: " + " ".join(random.Random(seed).choices(WORDS.split(), k=60))

    good = [prose(f"{index}-{n}") for n in range(350)] + [prose(f"common-{n}") for n in range(50)]
    return good + ["too short"] * 40 + ["$$ 404 ## " * 30] * 30 + ["buy now " * 40] * 30


def generate(index, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shard = folder / f"shard-{index:04}.jsonl"
    shard.write_text("".join(json.dumps({"id": f"{index}-{n}", "text": t}) + "\n" for n, t in enumerate(texts(index))))
    return shard
