# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find custom_ops/kernels -type f)

.PHONY: demo test test-install test-sanitized lint bench bench-models clean

demo: $(VENV)/.core
	$(BIN)/opfuse demo -o opfuse-demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -q

test-install: $(VENV)/.test
	$(BIN)/python -m pytest -q -m install

test-sanitized: $(VENV)/.test
	$(BIN)/python -m pytest -q -m sanitized

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.core
	$(BIN)/python benchmarks/single_sites.py

bench-models: $(VENV)/.export
	$(BIN)/python benchmarks/real_models.py

clean:
	rm -rf $(VENV) build dist opfuse-demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# An extra's own requirements, without building the kernels again.
$(VENV)/.test $(VENV)/.lint $(VENV)/.export: $(VENV)/.%: $(VENV)/.core
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement $@.txt
	@touch $@
