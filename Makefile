PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)

.PHONY: demo test gpu-test cluster-test install

demo: $(VENV)/.installed
	$(BIN)/dinrec demo

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile

# Installs nothing. It uses .venv if there is one, and else the Python on the path. ROWS is a folder with one job file.
gpu-test:
	ROWS="$(abspath $(ROWS))" $(or $(wildcard $(BIN)/python),$(PYTHON)) tests/gpu/run.py

# As root, with Debian's slurm-wlm, munge and iproute2.
cluster-test: $(VENV)/.installed-dev
	$(BIN)/pytest --override-ini addopts= tests/cluster

install: $(VENV)/.installed

# TorchRec's own requirements would pull in the CUDA build of FBGEMM on every machine.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --editable ".[$(EXTRA)]"
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

# s3fs takes only a few versions of botocore, and pip would search for minutes for the boto3 that goes with them.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$(EXTRA),s3]"
	$(BIN)/pip install --quiet "boto3==$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')"
	$(BIN)/pip install --quiet --editable ".[$(EXTRA),dev]"
	touch $@
