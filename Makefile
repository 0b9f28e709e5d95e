# Each target sets up what it needs in .venv, apart from gpu-check, which uses the Python that it finds.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
OUT ?= gpu-check
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

ifeq ($(shell uname -sm),Linux x86_64)
RTX := ,tensorrt-rtx
endif

.PHONY: demo test lint docs exhaustive wheel-check lowest-check platform-check bench gpu-check

demo: .venv/installed
	@$(BIN)/kronos-rt demo --format table

# Two processes share two cores, so PyTorch and NumPy get one thread in each.
test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q tests/test_structure.py
	$(BIN)/mypy

# Any warning fails the build, and a broken link or anchor is one. A full build is needed to see them all.
docs: .venv/dev-installed
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site
	@echo "Open build/site/index.html"

# What is too slow for `make test`: every GPU kernel for every card, and the large shapes' exports.
exhaustive: .venv/dev-installed .venv/triton-3.6
	PATH="$(CURDIR)/$(BIN):$$PATH" KRONOS_RT_OLD_TRITON=$(CURDIR)/.venv/triton-3.6 OMP_NUM_THREADS=1 \
		$(BIN)/pytest -m exhaustive -n 2 --dist loadfile

# These three install the built wheel in a temporary folder. docs/installing.md says what each one runs.
wheel-check: .venv/dev-installed
	.ci/check-install "$(abspath $(BIN))/python"

lowest-check: .venv/dev-installed
	.ci/check-lowest "$(abspath $(BIN))/python"

platform-check: .venv/dev-installed
	.ci/check-platforms "$(abspath $(BIN))/python"

bench: .venv/dev-installed
	$(BIN)/pytest bench

gpu-check:
	PYTHONPATH=.:kernels:export:$$PYTHONPATH $(PYTHON) bench/gpu_check.py --output $(OUT)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# The demo needs only the base install. The development install below adds to the same .venv.
.venv/installed: pyproject.toml setup.py | .venv/pyvenv.cfg
	@echo "Installing kronos-rt in .venv, which takes about a minute"
	$(PIP) -e .
	@touch $@

# The reference is the tests' oracle. Its own pins are old, so it comes without them.
.venv/dev-installed: pyproject.toml setup.py tests/reference.txt | .venv/pyvenv.cfg
	$(PIP) -e ".[dev,onnx,dask$(RTX)]"
	$(PIP) --no-deps --require-hashes -r tests/reference.txt
	@touch .venv/installed $@

.venv/triton-3.6: | .venv/pyvenv.cfg
	$(PIP) --no-deps --target $@ triton==3.6.0
