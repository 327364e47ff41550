"""What is recognised in a job file's shell text: an activation, or a second cluster."""

import pytest

from curator_cluster.settings import shell_text


@pytest.mark.parametrize(
    ("setup", "run", "named"),
    [
        ("source env.sh", "python a.py", "source env.sh"),
        ("cd x &&  . venv/bin/activate\r\npip install y", "python a.py", ". venv/bin/activate"),
        ("module load cuda/12", "python a.py", "module load cuda/12"),
        ("conda create -n a\nconda activate a", "python a.py", "conda activate a"),
        ("pip install x\nexport HF_HOME=/data  # models\n", "python a.py", "export HF_HOME"),
        ("export CC=gcc\npip install .", "python a.py", None),
        ("conda activate a\npip install x", "conda activate a; python a.py", None),
        ("pip install . && echo source done\n# source env.sh", "python a.py", None),
    ],
)
def test_setup_that_looks_like_an_activation(setup, run, named):
    assert [warning.split("`")[1] for warning in shell_text.lost_activation(setup, run)] == ([named] if named else [])


@pytest.mark.parametrize(
    ("run", "starts"),
    [
        ("curator-cluster run -- python a.py", True),
        ("cd x && DEVICE=gpu exec venv/bin/curator-cluster run a", True),
        ("echo hi\npython3 -m curator_cluster run a", True),
        ("srun curator-cluster run a", False),
        ("curator-cluster status # not curator-cluster run", False),
    ],
)
def test_a_command_that_starts_a_cluster_of_its_own(run, starts):
    assert shell_text.starts_cluster(run) == starts
