"""The guide from top to bottom, as it is typed, on real Slurm.

The GPU driver is the fake one, so PyTorch computes on the CPU. A tiny GPT-2 replaces the download.
"""

import json
import re
import subprocess
import textwrap

import pytest

from support import environments, gpu
from support.harness import LONG_PATIENCE, ROOT

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TINY_MODEL = """
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("model")
    sizes = {"vocab_size": len(vocabulary), "n_embd": 8, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("model")
"""


def follow(box, page):
    """Saves the page's files, applies its diffs, runs its commands, and compares what it says that they print."""
    output = ""
    for language, block in BLOCK.findall(page):
        first, _, rest = block.partition("\n")
        if language in ("python", "yaml"):
            box.write(first.removeprefix("# "), block).chmod(0o666)
        elif language == "diff":
            file = box.dir / first.removeprefix("# ")
            old, new = (line[1:] for line in rest.splitlines())
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
        elif language == "sh" and not block.startswith(("pip install", "hf download")):
            ran = box.start("bash", "-ec", block).exits(1 if "# fails" in block else 0, LONG_PATIENCE)
            output = ran.output.replace(str(box.dir), "~/corpus")
        elif language == "text":  # exact lines, in which ... stands for any text
            for line in block.splitlines():
                assert re.search("(?m)^" + ".*".join(map(re.escape, line.split("..."))) + "$", output), (line, output)
        elif language == "console":  # tables whose figures vary
            assert labels(block) <= labels(output), output


def labels(table):
    return set(re.findall(r"(?m)^([A-Za-z]+):?\s", table))


def documents(folder):
    return {file.name: list(map(json.loads, file.read_text().splitlines())) for file in folder.glob("*.jsonl")}


@pytest.mark.waits
def test_a_newcomer_can_follow_the_guide(slurm):
    gpu.rig(slurm, "torch")
    subprocess.run(
        [environments.build("torch") / "python", "-c", textwrap.dedent(TINY_MODEL)], cwd=slurm.dir, check=True
    )
    subprocess.run(["chmod", "-R", "a+rX", slurm.dir / "model"], check=True)
    slurm.environ.update(HF_HUB_OFFLINE=1, FAKE_GPUS="1000,1000")
    follow(slurm, (ROOT / "docs/guide.md").read_text())
    assert not any("(part-13.jsonl)" in one.output for one in slurm.started), "it had no output to withdraw"

    def is_good(text):
        return len(text.split()) >= 20 and "winter winter winter winter" not in text

    raw, scored = documents(slurm.dir / "raw"), documents(slurm.dir / "scored")
    assert {name: [one["text"] for one in shard] for name, shard in scored.items()} == {
        name: [one["text"] for one in shard if is_good(one["text"])] for name, shard in raw.items()
    }
    assert all(one["perplexity"] > 1 for shard in scored.values() for one in shard)

    # Its table of further changes.
    for script in ("clean.py", "score.py"):
        text = (slurm.dir / script).read_text()
        slurm.write(script, "# A comment.\n" + re.sub(r"(map_shards\(.*?)\)", r"\1, dry_run=True)", text))
        slurm.start("python", script).exits(0).says("nothing to do")
    slurm.start("python", "clean.py", env={"MIN_WORDS": 40}).exits(0).says("12 to do: `MIN_WORDS` was 20, is 40")
    slurm.write("model/config.json", (slurm.dir / "model/config.json").read_text() + "\n")
    slurm.start("python", "score.py").exits(0).says("12 to do: ")
    slurm.assert_clean()
