# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LARGE_MODEL := build/exports/distilgpt2-torchscript.onnx
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find custom_ops -name '*.cpp' -o -name '*.h' -o -name CMakeLists.txt)

.PHONY: demo test test-shapes test-install test-sanitized test-isas test-oldest test-distributed test-pretrained lint clean
.PHONY: bench bench-bfloat16 bench-elementwise bench-training bench-scoring bench-sharding bench-models bench-optimizers bench-ascend

demo: $(VENV)/.core
	$(BIN)/opfuse demo -o opfuse-demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-shapes: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m shapes

test-install: $(VENV)/.test
	$(BIN)/python -m pytest -q -m install

test-sanitized: $(VENV)/.test
	$(BIN)/python -m pytest -q -m sanitized

test-isas: $(VENV)/.test
	$(BIN)/python -m pytest -q -m other_isas

# The oldest ml_dtypes. It also imports 1.5 s sooner than 0.7, which adds up over many processes.
OLD_DTYPES := build/old-dtypes
$(OLD_DTYPES): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ "ml-dtypes==0.5.*"

# The same build of the kernels, in the oldest ONNX Runtime that it supports.
test-oldest: $(VENV)/.test $(OLD_DTYPES)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target build/oldest "onnxruntime==1.20.*"
	PYTHONPATH=build/oldest $(BIN)/python -c "import onnxruntime; assert onnxruntime.__version__.startswith('1.20.')"
	PYTHONPATH=build/oldest:$(OLD_DTYPES) $(BIN)/python -m pytest -q tests/custom_ops tests/runtime tests/passes/test_lm_head.py \
		tests/autodiff/test_grad.py tests/test_torch.py::test_values_and_gradients

test-distributed: $(VENV)/.test $(VENV)/.mpi $(OLD_DTYPES)
	PYTHONPATH=$(abspath $(OLD_DTYPES)) tests/isolated.sh $(BIN)/python -m pytest -q -m "distributed and not pretrained" tests/sharding

# The models are fetched first, since the tests themselves have no network.
test-pretrained: $(VENV)/.test $(VENV)/.mpi $(VENV)/.export
	$(BIN)/python -c "from opfuse.models import causal_lm; causal_lm.load('distilbert/distilgpt2'); causal_lm.load('HuggingFaceTB/SmolLM2-135M-Instruct')"
	$(BIN)/python -c "import transformers; transformers.AutoTokenizer.from_pretrained('distilbert/distilgpt2')"
	HF_HUB_OFFLINE=1 tests/isolated.sh $(BIN)/python -m pytest -q -m pretrained tests/sharding tests/cli tests/test_score.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/single_sites.py --chart docs/performance.svg

bench-bfloat16: $(VENV)/.bench
	$(BIN)/python benchmarks/narrow_products.py

bench-elementwise: $(VENV)/.bench
	$(BIN)/python benchmarks/elementwise.py

bench-training: $(VENV)/.bench
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/training.py --case options

bench-scoring: $(VENV)/.export
	$(BIN)/python benchmarks/scoring.py

bench-sharding: $(VENV)/.mpi
	tests/isolated.sh $(BIN)/python benchmarks/sharding.py

bench-models: $(VENV)/.bench $(VENV)/.export
	$(BIN)/python benchmarks/real_models.py

bench-ascend: $(VENV)/.export
	$(BIN)/python benchmarks/ascend_models.py

bench-optimizers: $(VENV)/.bench $(VENV)/.export
	mkdir -p build/exports
	test -f $(LARGE_MODEL) || $(BIN)/python -m opfuse.models.causal_lm distilbert/distilgpt2 --exporter torchscript -o $(LARGE_MODEL)
	$(BIN)/python benchmarks/optimizers.py $(LARGE_MODEL)

clean:
	rm -rf $(VENV) build dist opfuse-demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# An extra's own requirements, without building the kernels again.
$(VENV)/.test $(VENV)/.lint $(VENV)/.export $(VENV)/.bench $(VENV)/.mpi: $(VENV)/.%: $(VENV)/.core
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement $@.txt
	@touch $@
