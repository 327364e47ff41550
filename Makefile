# make demo [ARGS="--input my-shards"]    run the example on this machine
# make test [ARGS="-k slurm"]             run the tests
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Only the modules that are used get compiled, and that once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-gpu test-newest-slurm lint docs

demo: .venv/has-examples
	"$(BIN)/curator-cluster" run -- "$(BIN)/python" examples/curate.py --output demo-output $(ARGS)

test: .venv/has-dev
	"$(BIN)/pytest" -n 5 --dist worksteal $(ARGS)

# The rules and the parsers. They start no job and need no root.
test-quick: .venv/has-dev
	"$(BIN)/pytest" -n 2 --dist worksteal -q tests/unit $(ARGS)

# The Slurm tests on the newest Slurm that Debian has. It is unpacked, not installed.
NEWEST_SLURM ?= /var/tmp/curator-cluster-slurm-sid
test-newest-slurm: .venv/has-dev
	[ -d "$(NEWEST_SLURM)/usr" ] || tests/testbed/testbed fetch sid "$(NEWEST_SLURM)"
	TESTBED_SLURM="$(NEWEST_SLURM)" "$(BIN)/pytest" -n 3 --dist worksteal tests/slurm $(ARGS)

# In an environment that has pytest, its two plugins, and the cuda12 or cuda13 extra.
test-gpu: export PATH := $(subst $(BIN):,,$(PATH))
test-gpu:
	$(PYTHON) -m pytest -m hardware tests/local/test_gpu_hardware.py

lint: .venv/has-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/shellcheck" scripts/*.sh container/*.sh curator_cluster/slurm/*.sh \
		tests/testbed/testbed tests/testbed/enter_container .ci/run

docs: .venv/has-dev
	"$(BIN)/python" docs/make_settings.py > docs/settings.md

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet uv

# uv is many times quicker; pip is for machines whose index only pip's configuration knows.
.venv/has-%: pyproject.toml | .venv/bin/uv
	"$(BIN)/uv" pip install --quiet --python .venv --editable ".[$*]" || \
		"$(BIN)/python" -m pip install --quiet --editable ".[$*]"
	touch $@
