PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test chaos lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[robot,plot,sim,serve,track,dev]"
	touch $@

# Trains on Python's own reference manual, which ships with the interpreter.
demo: install
	$(BIN)/python examples/python_manual.py runs/python-manual.jsonl
	$(BIN)/tokenloom train examples/demo.toml --data.path runs/python-manual.jsonl --out runs/demo
	$(BIN)/tokenloom generate runs/demo --prompt "A function" --max-tokens 120 --temperature 0.6
	@echo

test: install
	$(BIN)/pytest --numprocesses 2 --quiet

# About half an hour on two cores.
chaos: install
	$(BIN)/python tests/chaos.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
