PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin

# Byte code is written at the first import, since compiling every installed file takes minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test pytest chaos lint format docs surface bench kills gpu

help: ## List these commands
	@grep -E '^[a-z]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 10

demo: .venv/.demo ## Train, get killed three times, and end with the plain loop's weights
	$(BIN)/python examples/demo.py

test: lint docs pytest ## Run the linters, build the manual and run all tests

pytest: .venv/.dev ## Run the tests alone
	$(BIN)/pytest -q -n 2 --dist worksteal

chaos: .venv/.dev ## Run the fault campaign and the other long tests, of which `make test` runs a slice
	-$(BIN)/pip install --quiet --only-binary atheris --group fuzz
	$(BIN)/pytest -n 2 --dist worksteal --long

lint: .venv/.dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev ## Format the code and sort its imports
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/.dev ## Rewrite the reference from the code, and build the manual into site/
	$(BIN)/python -m tools.reference
	$(BIN)/python -m tools.manual
	$(BIN)/zensical build --strict

surface: .venv/.dev ## Rewrite the listing of the public surface, after adding to it
	$(BIN)/python -m tools.surface > tests/public_surface.txt

bench: .venv-peers/.peers ## Measure pillion beside its peers, and rewrite the figures in the docs and benchmarks/README.md
	.venv-peers/bin/python benchmarks/suite.py

kills: .venv-peers/.peers ## Kill pillion and its peers alike, and print the table of docs/reliability.md
	.venv-peers/bin/python benchmarks/kill_peers.py

# It installs nothing, and goes around tests/conftest.py, which needs more than pytest and keeps JAX on the CPU.
gpu: ## Test and measure on a GPU, with a PYTHON that has pillion, pytest and the frameworks. DEVICE=cpu is a dry run
	GPU_TESTS_DEVICE=$(DEVICE) PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest -q --confcutdir tests/gpu tests/gpu
	$(PYTHON) benchmarks/bench_gpu.py $(if $(filter cpu,$(DEVICE)),--quick)

.venv/.pip .venv-peers/.pip:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "pip>=25.1"
	touch $@

.venv/.demo: pyproject.toml .venv/.pip
	$(BIN)/pip install --quiet --editable . --group demo
	touch $@

# uv is several times faster than pip, and reads none of its settings. So it is told pip's index, and PyTorch comes by
# pip, which may have been pointed at the build for this machine.
.venv/.dev: pyproject.toml .venv/.pip
	$(BIN)/pip install --quiet --no-compile --no-deps uv $$(grep -om1 'torch==[0-9.]*' pyproject.toml)
	index=$${PIP_INDEX_URL:-$$($(BIN)/pip config get global.index-url 2>/dev/null)}; \
	  $(BIN)/uv pip install --quiet --python .venv $${index:+--default-index "$$index"} --editable . --group dev
	touch $@

.venv-peers/.peers: pyproject.toml .venv-peers/.pip
	$(@D)/bin/pip install --quiet --editable . --group peers
	touch $@
