PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check

# A Jetson has TensorRT and OpenCV from JetPack, and runs the demo without PyTorch.
# macOS has no TensorRT.
JETSON := $(wildcard /etc/nv_tegra_release)
MACOS := $(filter Darwin,$(shell uname -s))
EXTRAS := $(if $(JETSON),,$(if $(MACOS),[train],[train,rtx]))

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder

.PHONY: demo test test-all lint test-gpu test-jetson

demo: $(VENV)/.installed
	$(BIN)/edgedet demo

test: $(VENV)/.installed-dev
	$(PYTEST)

test-all: $(VENV)/.installed-dev
	$(PYTEST) --exhaustive

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It installs nothing, so it works offline, with whatever packages the machine has.
test-gpu:
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m pytest -q -rs \
		tests/gpu tests/engine/test_builder.py $(if $(JETSON),,tests/train/test_step.py)

# A Jetson's CPU side under qemu, compared with this machine.
test-jetson: $(VENV)/.installed-dev $(VENV)/jetson/.installed
	OMP_NUM_THREADS=1 EDGEDET_JETSON=$(VENV)/jetson $(BIN)/pytest -q -rP tests/jetson

$(VENV)/jetson/.installed: setup.cfg tests/jetson/emulator.py | $(VENV)/.installed-dev
	$(BIN)/python tests/jetson/emulator.py $(VENV)/jetson
	touch $@

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(if $(JETSON),--system-site-packages) $(VENV)
	$(PIP) -e '.$(EXTRAS)'
	touch $@

# Tests read MMDetection's stock configs, score tracks with TrackEval, and load the plugins into two
# versions of TensorRT's bindings. Ultralytics and Roboflow's trackers are peers. None of these needs
# all its dependencies.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) -e '.[dev,hub,openvino,serve]'
	$(PIP) --no-deps mmdet==3.3.0 trackeval==1.3.0 ultralytics==8.4.190 \
		trackers==2.6.1 supervision==0.34.4
ifeq ($(shell uname -sm),Linux x86_64)
	$(PIP) --no-deps tensorrt-lean-cu13-bindings==11.4.0.106 tensorrt-lean-cu13-libs==11.4.0.106
	$(PIP) --no-deps --upgrade --target $(VENV)/tensorrt-lean-10 \
		tensorrt-lean-cu12-bindings==10.16.1.11 tensorrt-lean-cu12-libs==10.16.1.11
endif
	touch $@
