PYTHON ?= python3
BIN := .venv/bin

.PHONY: help demo test chaos lint format bench

help: ## List these commands
	@grep -E '^[a-z]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 10

demo: .venv/.demo ## Train, get killed three times, and end with the plain loop's weights
	$(BIN)/python examples/demo.py

test: lint ## Run the linters and all tests
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 --dist worksteal

chaos: .venv/.dev ## Run the long fault campaign, of which `make test` runs a slice
	$(BIN)/pytest tests/chaos --long

lint: .venv/.dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev ## Format the code and sort its imports
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv-peers/.peers ## Measure pillion beside its peers, and rewrite the table in docs/performance.md
	.venv-peers/bin/python benchmarks/suite.py

.venv/.pip .venv-peers/.pip:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "pip>=25.1"
	touch $@

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml .venv/.pip
	$(BIN)/pip install --quiet --editable . --group $*
	touch $@

.venv-peers/.peers: pyproject.toml .venv-peers/.pip
	$(@D)/bin/pip install --quiet --editable . --group peers
	touch $@
