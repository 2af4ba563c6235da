PYTHON ?= python3
BIN := .venv/bin
EVALPIPE := $(BIN)/evalpipe
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
# Without bytecode, each of the tests' many processes would compile the libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-large check format test-models bench pins

demo: .venv/.runs
	$(EVALPIPE) run configs/rag.yaml

# eval, sweep and plan are the ones that `evalpipe init` gives a new project.
include examples/eval.mk
eval sweep plan: .venv/.runs

# The workers fill the cores, so numpy's own threads would only take time from them.
test: .venv/.develops
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

test-large: .venv/.develops
	$(BIN)/pytest -m large

check: .venv/.develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.6.12 lint --error-on-warnings

format: .venv/.develops
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# SmolLM2 under llama.cpp, and MiniLM. llama-server is taken from PATH, or else from conda-forge.
test-models: .venv/.models .models/smol.gguf
	command -v llama-server || test -x .models/llama/bin/llama-server || \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.models/llama" --channel conda-forge 'llama.cpp=*=cpu*'
	PATH="$$PATH:$(CURDIR)/.models/llama/bin" $(BIN)/pytest -m models

bench: .venv/.develops
	$(BIN)/python -m benchmarks.run $(ARGS)

pins: .venv/.models
	$(BIN)/python -m pip list --format freeze --exclude evalpipe --exclude pip --exclude setuptools > constraints.txt

.models/smol.gguf: | .venv/.models
	$(BIN)/python tests/models/fetch_smollm2.py $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

.venv/.runs: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable . && touch $@

.venv/.develops: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable '.[dev]' && touch $@ .venv/.runs

.venv/.models: .venv/.develops
	$(INSTALL) --editable '.[local]' gguf && touch $@
