PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check

TORCH := build/torch
APPLICATIONS := build/applications
DEMO := build/demo
MODEL := $(DEMO)/convnet.onnx
IS_TFLITE := $(filter %.tflite %.TFLITE,$(MODEL))
PEER := $(if $(IS_TFLITE),litert,onnxruntime)
IS_MS := $(filter %.ms %.MS,$(MODEL))
EXTRA := $(if $(IS_TFLITE),litert,verify)

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-emulated test-opencl test-random test-mutation test-real test-torch conformance lint docs bench bench-decoders bench-precision bench-torch bench-applications bench-layers bench-shipping install
.DELETE_ON_ERROR:

# make demo [MODEL=your.onnx] [ARGS="--shape input=1x3x224x224"] [EXPECTED=answers.npz]
# No peer runs a .ms file, so it is verified only if EXPECTED is given, and is timed alone.
demo: $(VENV)/.installed-$(EXTRA) $(filter $(DEMO)/convnet.onnx,$(MODEL))
	@mkdir -p $(DEMO)
	$(BIN)/nnkiln compile "$(MODEL)" -o $(DEMO)/model.so $(ARGS)
	$(BIN)/nnkiln run $(DEMO)/model.so $(ARGS)
ifneq ($(or $(EXPECTED),$(if $(IS_MS),,peer)),)
	$(BIN)/nnkiln verify "$(MODEL)" $(DEMO)/model.so $(if $(EXPECTED),--expected "$(EXPECTED)") $(ARGS)
endif
	$(BIN)/nnkiln bench "$(MODEL)" $(DEMO)/model.so $(if $(IS_MS),,--against $(PEER)) $(ARGS)

# make test [ARGS="-k softmax"]
test: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow" --ignore tests/pytorch $(ARGS)

# The widest sweeps, and what earlier releases stored. They would take `make test` past ten minutes.
test-slow: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow -rs --ignore tests/pytorch $(ARGS)

# PyTorch's models and torch.compile. The other tests run without PyTorch, which this installs apart.
test-torch: $(TORCH)/.installed
	PYTHONPATH=$(abspath $(TORCH)) $(BIN)/pytest -q -n 2 --dist worksteal tests/pytorch $(ARGS)

# Every NNRt case on every emulated CPU, of which `make test` runs a sample.
test-emulated: install
	-bash .ci/musl_sysroot
	NNKILN_TEST_ALL_CASES=1 $(BIN)/pytest -q -n 2 --dist worksteal -rs tests/targets $(ARGS)

# Every NNRt case on OpenCL, likewise.
test-opencl: install
	NNKILN_TEST_ALL_CASES=1 $(BIN)/pytest -q -n 2 --dist worksteal -rs tests/gpu \
		tests/runtime/test_sanitizers.py $(ARGS)

# Hundreds of random ONNX graphs, likewise. make test-random [GRAPHS=1000]
test-random: install
	NNKILN_RANDOM_GRAPHS=$(or $(GRAPHS),300) $(BIN)/pytest -q tests/onnx/test_onnx_random_graphs.py

# Damaged models, records and libraries, likewise. make test-mutation [CASES=100000] [SEED=7]
test-mutation: install
	$(BIN)/python -m tests.mutation --cases $(or $(CASES),20000) --seed $(or $(SEED),0)

# Published models, compiled and verified. It downloads and builds those that are missing.
# make test-real [ARGS="piper --models-dir DIR"]
test-real: install
	$(BIN)/python -m benchmarks.real $(ARGS)

# Every node case of onnx.backend.test, likewise. It writes the table in docs/onnx.md, and the
# baseline that ARGS=--check compares a run with.
# make conformance [ARGS="Conv Resize"] runs those of some operators.
conformance: install
	$(BIN)/python -m tests.conformance --jobs 2 $(or $(ARGS),--write-table)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m nnkiln.compiler.frontends.nnrt.reference > docs/operators.md

# make bench [ARGS="resnet18 --threads 1"]
bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# Single layers beside ONNX Runtime. make bench-layers [ARGS="Conv --threads 1"]
bench-layers: install
	$(BIN)/python -m benchmarks.layers $(ARGS)

# The target x86-64 beside libraries for one level, and how soon a run stops.
bench-shipping: install
	$(BIN)/python -m benchmarks.shipping $(ARGS)

# A language model beside llama.cpp and ONNX Runtime. Building llama.cpp needs CMake, cc and c++.
# make bench-decoders [ARGS="speed --bits 4 --threads 2"]
bench-decoders: install
	$(BIN)/python -m benchmarks.decoders $(ARGS)

# int8 and tuned mixes of precisions. make bench-precision [ARGS="int8 --models minilm"]
bench-precision: install
	$(BIN)/python -m benchmarks.precision $(ARGS)

# torch.compile with our back end, beside Inductor, which needs c++.
bench-torch: $(TORCH)/.installed
	PYTHONPATH=$(abspath $(TORCH)) $(BIN)/python -m benchmarks.pytorch $(ARGS)

# RapidOCR and Magika, with nnkiln in ONNX Runtime's place.
bench-applications: $(APPLICATIONS)/.installed
	$(BIN)/python -m compileall -q -x 'build|\.venv' . # as an installation does
	PYTHONPATH=$(abspath $(APPLICATIONS)) $(BIN)/python -m benchmarks.applications

install: $(VENV)/.installed-dev

# With no dependencies, since theirs would be another ONNX Runtime and an OpenCV that needs a screen.
$(APPLICATIONS)/.installed: | install
	$(PIP) install --upgrade --target $(APPLICATIONS) --no-deps rapidocr-onnxruntime==1.4.4 \
		magika==1.0.3 opencv-python-headless pillow pyclipper pyyaml shapely six tqdm
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-verify: pyproject.toml | $(BIN)/python
	$(PIP) install --editable ".[verify]"
	@touch $@

$(VENV)/.installed-litert: pyproject.toml | $(BIN)/python
	$(PIP) install --editable ".[litert]"
	@touch $@

# OpenVINO works without its telemetry package, but pip always brings it.
$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(PIP) install --editable ".[bench,dev]"
	$(PIP) uninstall --yes openvino-telemetry
	@touch $@ $(VENV)/.installed-verify $(VENV)/.installed-litert

$(TORCH)/.installed: benchmarks/requirements.txt | install
	$(PIP) install --upgrade --target $(TORCH) --constraint $< torch onnxscript transformers
	@touch $@

$(DEMO)/convnet.onnx: examples/small_convnet.py | $(VENV)/.installed-verify
	@mkdir -p $(DEMO)
	$(BIN)/python $< $@
