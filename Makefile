PYTHON ?= python3
NEWEST_PYTHON ?= $(PYTHON)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# The benchmarks' data. `python -m benchmarks.beside_peers --help` lists its files and where they come from.
DATA ?= data
GSM8K ?= $(DATA)/gsm8k/train.jsonl
PAIRS ?= $(DATA)/formats/dpo_en_demo.json
PLAYS ?= $(DATA)/tinyshakespeare/input.txt

# The packages that every task goes through, whose tests start no ranks, workers or servers.
QUICK := tests/data tests/batching tests/engine tests/checkpoint tests/tasks

.PHONY: demo docs test test-wide test-quick test-versions test-verifiers test-openenv test-null-gpu test-null-gpu-core test-gpu bench-gpu lint bench

demo: .venv/.base
	$(BIN)/treadle demo

# This rewrites the pages of flags, and builds the site into build/site. `.venv/bin/mkdocs serve` shows it, with search.
docs: .venv/.docs
	$(BIN)/python docs/tools/write_flags.py
	$(BIN)/mkdocs build --strict

# The tests start many processes. Where Python writes no bytecode of itself, each would compile the source again.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not wide"

test-wide: .venv/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m wide

test-quick: .venv/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(QUICK)

# `treadle verify` on the lowest versions that pyproject.toml allows, and on the newest, each in a scratch environment.
test-versions:
	PYTHON=$(PYTHON) .ci/versions lowest
	PYTHON=$(NEWEST_PYTHON) .ci/versions newest

TESTED_TORCH := $(shell grep '^torch==' constraints.txt)

# verifiers needs an older openai than .venv has, so it has an environment of its own. Only loopback is reachable.
VERIFIERS := .venv/verifiers
test-verifiers: $(VERIFIERS)/.installed
	unshare --map-root-user --net sh -c \
		'ip link set lo up && $(VERIFIERS)/bin/pytest --quiet tests/rollout/test_verifiers.py'

$(VERIFIERS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VERIFIERS)
	$(VERIFIERS)/bin/pip install --quiet --editable '.[ray,verifiers]' $(TESTED_TORCH) pytest pytest-timeout
	touch $@

# openenv needs an older mcp than .venv has. So this also tests the MCP tools under that version.
OPENENV := .venv/openenv
test-openenv: $(OPENENV)/.installed
	unshare --map-root-user --net sh -c \
		'ip link set lo up && $(OPENENV)/bin/pytest --quiet tests/rollout/test_openenv.py tests/rollout/test_mcp.py'

$(OPENENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OPENENV)
	$(OPENENV)/bin/pip install --quiet --editable '.[mcp,openenv,ray]' $(TESTED_TORCH) pytest pytest-timeout
	touch $@

# The CUDA code with no GPU; see tests/null_gpu/README.md. It has an environment of its own, with a CUDA build of torch.
NULL_GPU := .venv-null-gpu
NULL_GPU_TESTS := $(NULL_GPU)/bin/python tests/null_gpu/launch.py -m pytest --quiet --numprocesses 2 --dist worksteal \
	--confcutdir tests/null_gpu tests/null_gpu

test-null-gpu: $(NULL_GPU)/.installed
	$(NULL_GPU_TESTS)

test-null-gpu-core: $(NULL_GPU)/.installed
	$(NULL_GPU_TESTS) -m core

# These two install nothing: they take .venv where there is one, and else $(PYTHON) with the packages that it has.
ANY_PYTHON = PYTHONPATH=src$(if $(PYTHONPATH),:$(PYTHONPATH)) $(firstword $(wildcard $(BIN)/python) $(PYTHON))

test-gpu:
	$(ANY_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device.")'
	$(ANY_PYTHON) -m pytest --quiet tests/gpu $$($(ANY_PYTHON) -c 'import xdist; print("-n auto --maxprocesses 12")' 2>/dev/null)

bench-gpu:
	$(ANY_PYTHON) benchmarks/gpu.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	@test -f "$(GSM8K)" || { echo "Pass GSM8K=FILE: train.jsonl from github.com/openai/grade-school-math"; exit 2; }
	@test -f "$(PAIRS)" || { echo "Pass PAIRS=FILE: data/dpo_en_demo.json from github.com/hiyouga/LLaMA-Factory"; exit 2; }
	@test -f "$(PLAYS)" || { echo "Pass PLAYS=FILE: data/tinyshakespeare/input.txt from github.com/karpathy/char-rnn"; exit 2; }
	$(BIN)/python -m benchmarks.beside_peers --data "$(DATA)" $(if $(LLAMA_CPP),--llama_cpp $(LLAMA_CPP))
	$(BIN)/python benchmarks/agents.py crowd
	$(BIN)/python benchmarks/models.py
	$(BIN)/treadle pretrain --config recipes/shakespeare.yaml --data.train "$(PLAYS)"
	$(BIN)/python benchmarks/long_samples.py small
	$(BIN)/python benchmarks/long_samples.py smollm2
	$(BIN)/python benchmarks/ranks.py --data "$(GSM8K)"
	$(BIN)/python benchmarks/rank_memory.py
	$(BIN)/python benchmarks/asynchronous.py plain
	$(BIN)/python benchmarks/asynchronous.py tools
	$(BIN)/python benchmarks/learning.py grpo stale ppo dpo reward kto simpo distill on-policy nf4 adamw8bit
	$(BIN)/python -m benchmarks.learning_beside_trl
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/token_cache.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/plan_memory.py --data "$(GSM8K)" --pairs "$(PAIRS)"
	$(BIN)/python benchmarks/templates.py
	$(BIN)/python benchmarks/structured.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.dev .venv/.bench .venv/.docs: .venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@ .venv/.base

$(NULL_GPU)/.installed: pyproject.toml tests/null_gpu/requirements.txt
	$(PYTHON) -m venv $(NULL_GPU)
	$(NULL_GPU)/bin/pip install --quiet --requirement tests/null_gpu/requirements.txt --editable '.[hybrid,quantize]'
	touch $@
