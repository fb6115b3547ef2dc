PYTHON ?= python3
BIN := .venv/bin
# A strict editable install links each file, so it is redone when a source folder gains or loses one.
SOURCE_FOLDERS := $(shell find pipeline ops datasets -type d ! -name __pycache__)
INSTALL := $(BIN)/pip install --quiet --config-settings editable_mode=strict --editable

# The oldest versions that pyproject.toml allows. This torch brings CUDA 12.4's NVRTC.
FLOOR_PACKAGES := torch==2.6.0 torchvision==0.21.0 pillow==11.1.0 'numba==0.61.*' 'numpy==2.0.*' cupy-cuda12x
FLOOR_TESTS := decode jpeg metadata transparency sample_formats mask_files loader passes ops functional \
  order operator_dtypes preprocess stats kernels gpu_runtime jit native
ARCHITECTURES := 70 75 80 86 89 90 100 120

.PHONY: demo test test-floor test-nvrtc lint

demo: .venv/installed  ## FOLDER=path runs it on your own images
	$(BIN)/warpfeed demo $${FOLDER:+"$$FOLDER"}

test: .venv/installed-dev
	$(BIN)/pytest

test-floor: .venv-floor/installed  ## a subset of the tests, on a wheel and FLOOR_PACKAGES
	rm -rf build/lib
	.venv-floor/bin/pip install --quiet --no-deps --force-reinstall .
	OMP_NUM_THREADS=1 WARPFEED_TEST_EXAMPLES=10 .venv-floor/bin/pytest $(FLOOR_TESTS:%=tests/test_%.py)

# Each compiles for those ARCHITECTURES that it knows. The empty directory name selects torch's NVRTC.
test-nvrtc: .venv/installed-dev .venv/nvrtc-12.4 .venv/nvrtc-12
	for directory in .venv/nvrtc-12.4 .venv/nvrtc-12 ""; do \
	  WARPFEED_TEST_NVRTC=$$directory WARPFEED_TEST_ARCHITECTURES="$(ARCHITECTURES)" \
	    $(BIN)/pytest tests/test_kernels.py || exit; \
	done

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p warpfeed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# CuPy must be for the CUDA version of the torch that was installed.
.venv/installed: pyproject.toml $(SOURCE_FOLDERS) | $(BIN)/pip
	$(INSTALL) .
	cuda=$$($(BIN)/python -c 'import torch; print(torch.version.cuda[:2] if torch.cuda.is_available() else "")') \
	  && if [ -n "$$cuda" ]; then $(INSTALL) ".[cuda$$cuda]"; fi
	touch $@

# The tests compile the kernels with CuPy's NVRTC, and run DALI, with or without a GPU.
# moto's boto3 must match the botocore that s3fs allows, which pip would take minutes to find.
.venv/installed-dev: .venv/installed
	$(INSTALL) ".[remote]"
	cuda=$$($(BIN)/python -c 'import torch; print((torch.version.cuda or "13")[:2])') \
	  && boto=$$($(BIN)/python -c 'import botocore; print(botocore.__version__)') \
	  && $(INSTALL) ".[dev,cuda$$cuda,dali$$cuda]" "boto3==$$boto"
	touch $@

.venv/nvrtc-%: | $(BIN)/pip
	$(BIN)/pip install --quiet --target $@ 'nvidia-cuda-nvrtc-cu12==$*.*'

# It follows the editable install, since both write the project's build files.
.venv-floor/installed: pyproject.toml Makefile | .venv/installed-dev
	$(PYTHON) -m venv .venv-floor
	.venv-floor/bin/pip install --quiet --no-compile ".[parquet]" $(FLOOR_PACKAGES) hypothesis psutil pytest tifffile
	touch $@
