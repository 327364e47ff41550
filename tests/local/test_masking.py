"""No secret stands in a file that a job writes."""


def test_a_preload_that_fails_and_the_commands_own_words_show_no_token(box):
    box.write("broken.py", "import os\ndef dask_setup(worker): raise KeyError(os.environ['HF_TOKEN'])")
    job = box.cli("run", "--preload", "broken.py", "--", "echo", "hf_abcdefgh", env={"HF_TOKEN": "hf_abcdefgh"})
    job.exits(125).says("KeyError: '<HF_TOKEN>'")
    written = [path.read_text() for path in box.job.rglob("*") if path.is_file()]
    assert "hf_abcdefgh" not in "".join([job.output, *written])


def test_data_on_standard_output_is_left_as_it_is(box):
    job = box.cli("run", "--workers", 1, "--command", "echo $A_TOKEN; echo $A_TOKEN >&2", env={"A_TOKEN": "abcdefgh"})
    assert job.exits(0).stdout == "abcdefgh\n"
    assert "\n<A_TOKEN>\n" in job.stderr
