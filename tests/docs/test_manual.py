"""The manual's commands, files and links, and the examples, against the product as it is."""

import inspect
import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

import curator_cluster as cc
from curator_cluster import cli, jobfile, settings
from curator_cluster.cli import commands
from curator_cluster.errors import Outcome, State
from curator_cluster.jobdir.job import marker_of
from curator_cluster.jobfile import stages
from curator_cluster.jobfile.sections import PLATFORM_KEYS
from curator_cluster.jobs.status.facts import JobState
from curator_cluster.jobs.submit import submitter
from curator_cluster.settings.stages import OF_A_STAGE
from support import environments
from support.harness import ROOT

COMMANDS = cli.main.commands
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "tests/testbed/README.md",
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    pages = [page for page in PAGES if page.name != "guide.md"]  # test_guide.py runs that page in order
    found = [(page, block) for page in pages for block in pattern.findall(page.read_text())]
    return [pytest.param(block, id=f"{page.stem}-{index}") for index, (page, block) in enumerate(found)]


def manual(name):
    return (ROOT / "docs" / name).read_text()


def test_the_settings_page_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "docs/make_settings.py"], text=True)
    assert made == manual("settings.md"), "run `make docs`"


@pytest.mark.parametrize("block", blocks("sh"))
def test_shell_commands_parse(block):
    assert subprocess.run(["bash", "-n"], input=block, text=True).returncode == 0
    for line in block.replace("\\\n", "").splitlines():
        words = shlex.split(re.sub(r'^eval "\$\((.*)\)"', r"\1", line), comments=True)
        given = settings.resolve({}, dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word)))
        assert not given.errors + given.warnings
        if words[:1] == ["make"]:
            assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        if "curator-cluster" in words and words[0] in ("curator-cluster", "srun"):
            name, *rest = words[words.index("curator-cluster") + 1 :]
            parsed = COMMANDS[name].make_context(name, rest).params
            flags = {key: value for key, value in parsed.items() if name == "run" and key in settings.SETTINGS}
            assert not settings.resolve(commands.read_flags(flags), {}).errors


def test_the_datatrove_snippet_filters_and_notices_an_edited_step(box):
    (block,) = re.findall(r"```python\n(.*?)```", manual("datatrove.md"), re.DOTALL)
    box.use(environments.build("datatrove"))
    box.write("raw/a.jsonl", '{"id": "1", "text": "Lorem ipsum"}\n{"id": "2", "text": "dolor"}\n')
    for pattern, plan, kept in [
        ("lorem ipsum", "1 shard to do", "2"),
        ("lorem ipsum", "nothing to do", "2"),
        ("dolor", "1 to do", "1"),
    ]:
        box.write("clean.py", block.replace("lorem ipsum", pattern))
        box.cli("run", "--workers", 1, "--", "python", "clean.py").exits(0).says(plan)
        assert json.loads((box.dir / "cleaned/a.jsonl").read_text())["id"] == kept


# test_gpu_hardware.py runs the one that needs a GPU.
@pytest.mark.parametrize(
    "block", [one for one in blocks("python") if not re.search("cudf_polars|datatrove", one.values[0])]
)
def test_python_snippets_run_in_a_job(box, block):
    environ = {"SLURM_JOB_ID": 4711, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 1, "INTERFACE": "lo"}
    box.run(block, "--workers", 1, env=environ).exits(0)


def requests_of(path):
    spec = jobfile.read(path, {})
    return [submitter.plan(spec, [name]).requests[name] for name in spec.sections or ["local"]]


@pytest.mark.parametrize("block", blocks("yaml"))
def test_job_files_give_a_request_for_each_of_their_platforms(block, tmp_path):
    (tmp_path / "job.yaml").write_text(block)
    for request in requests_of(tmp_path / "job.yaml"):
        content = yaml.safe_load(block)
        assert all(stage["run"].split()[1] in request.text for stage in content.get("stages", [content]))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/jobs/*.yaml")), ids=lambda path: path.name)
def test_example_job_files_give_requests_and_name_a_script_that_exists(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    spec = jobfile.read(path, {})
    for run in [stage.whole.run for stage in spec.stages] or [spec.run]:
        assert ((spec.workdir or ROOT) / run.split()[1]).is_file()
        assert all(run in request.text for request in requests_of(path))


@each_page
def test_links_and_paths_lead_somewhere(page):
    content = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", content):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for path in re.findall(r"\b(?:examples|scripts|benchmarks|container|tests)/[\w/.-]*\w", content):
        assert (ROOT / path).exists(), path
    source = [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for path in ROOT.glob("curator_cluster/**/*")]
    for path in re.findall(r"`([a-z_]+/[\w/-]*\.(?:py|sh|html))`", content):
        assert (ROOT / path).exists() or any(file.endswith(f"/{path}") for file in source), path


@each_page
def test_flags_in_the_text_exist(page):
    flags_of = {name: {flag for one in command.params for flag in one.opts} for name, command in COMMANDS.items()}
    for name, rest in re.findall(rf"`(?:curator-cluster )?({'|'.join(COMMANDS)}) ([^`]*)`", page.read_text()):
        assert set(re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])) <= flags_of[name], f"{name} {rest}"
    ours = set().union(*flags_of.values())  # for a flag that stands alone
    of_other_programs = {"--exclusive", "--cpus-per-task", "--no-kill", "--down", "--gres", "--only", "--nworkers"}
    of_other_programs |= {"--mem-per-cpu", "--mem-per-gpu", "--hint", "--export", "--nv", "--testbeds", "--sizing"}
    of_other_programs |= {"--signal", "--oom-kill-step", "--array", "--no-requeue", "--nthreads"}
    of_other_programs |= {"--lifetime", "--lifetime-stagger", "--lifetime-restart"}
    assert set(re.findall(r"(?<=[ (|]`)--[a-z-]+", page.read_text())) <= ours | of_other_programs


def test_every_key_of_a_platforms_section_is_described():
    for platform, keys in PLATFORM_KEYS.items():
        page = manual({"slurm": "job-files.md", "ssh": "ssh.md"}.get(platform, "clouds.md"))
        described = page.partition(f"Key under `{platform}`")[2].partition("\n\n")[0] or page
        assert [key for key in keys if f"`{key}`" not in described and f"`{platform}.{key}`" not in described] == []


def test_every_key_and_setting_that_a_stage_may_have_is_described():
    in_a_job_file = {"command": "run", "env": "envs"}
    keys = [in_a_job_file.get(key, key) for key in (*stages.KEYS, *OF_A_STAGE)]
    assert [key for key in keys if f"`{key}`" not in manual("pipelines.md")] == []


def test_every_state_and_every_key_of_status_is_described(box):
    page, seen = manual("jobs.md"), box.status(ROOT / "tests/data/job-0.2.0")
    keys = [*seen, *seen["tasks"], *seen["event_counts"], *seen["attempts"][0], *seen["stages"][0], *seen["shards"][0]]
    assert [word for word in (*JobState, *keys, *seen["nodes"][0]) if f"`{word}`" not in page] == []


def test_every_argument_of_map_shards_and_every_key_of_shards_is_described(box):
    keys = box.cli("shards", ROOT / "tests/data/shards-0.2.0/out", "--json").json()
    words = [*inspect.signature(cc.map_shards).parameters, *keys, *keys["jobs"][0], *keys["failures"][0]]
    assert [word for word in words if not re.search(f"`{word}[`=(]", manual("shards.md"))] == []


def test_the_marker_is_as_described():
    shown = json.loads(re.search(r"```json\n(.*?)```", manual("job-directory.md"), re.DOTALL)[1])
    written = marker_of(Outcome(State.FAILED, 7, "the command exited with code 7."), "4711", "4711.0.0", "n1")
    assert shown == {**written, "finished": shown["finished"]}


def test_the_failures_page_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("curator_cluster/**/*.py"))
    firsts = re.findall(r"^\| (`.*?) \|", manual("failures.md"), re.MULTILINE)
    quoted = [words for cell in firsts for words in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 20
    assert [words for words in quoted if words not in source] == []
