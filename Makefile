PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# A GSM8K file: JSON lines with `question` and `answer`.
GSM8K ?= ../shared/data/gsm8k/train.jsonl

.PHONY: demo test lint bench

demo: .venv/.base
	$(BIN)/treadle demo

test: .venv/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	@test -f "$(GSM8K)" || { echo "Pass GSM8K=FILE: train.jsonl from github.com/openai/grade-school-math"; exit 2; }
	$(BIN)/python benchmarks/beside_trl.py sft --data "$(GSM8K)"
	$(BIN)/python benchmarks/beside_trl.py grpo --data "$(GSM8K)"
	$(BIN)/python benchmarks/sampling.py --data "$(GSM8K)"
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/token_cache.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@ .venv/.base
