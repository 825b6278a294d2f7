# Each target sets up what it needs: in the active environment if there is one, else in .venv.
ENVIRONMENT := $(or $(VIRTUAL_ENV),$(CONDA_PREFIX),$(CURDIR)/.venv)
export PYTHON := $(ENVIRONMENT)/bin/python
CORE := $(wildcard torchvision_npu/engines/host/csrc/*)
STARTUP_HOOK := $(wildcard torchvision_npu/cli/startup.*)
INSTALLED_FROM := pyproject.toml setup.py requirement.txt $(CORE) $(STARTUP_HOOK)
# Named after the checkout, because one environment may serve several.
STAMP := $(ENVIRONMENT)/.torchvision_npu-$(shell pwd | cksum | cut -d' ' -f1)
STOCK_VIDEO := $(ENVIRONMENT)/share/torchvision-0.25
OLD_TRANSFORMERS := $(ENVIRONMENT)/share/transformers-4.57
UPSTREAM := $(ENVIRONMENT)/share/torchvision-tests
UPSTREAM_PACKAGE := torchvision-tests-0.25.0-cuda130_py312_h1728209_3.conda
PARALLEL := -n auto --maxprocesses 4 --dist worksteal
# The real torch_npu claims the device that the stand-in does, so it has an environment of its own.
REAL_NPU := $(abspath $(or $(TORCH_NPU_ENVIRONMENT),.venv-torch-npu))
REAL_NPU_STAMP := $(REAL_NPU)/$(notdir $(STAMP))
REAL_NPU_TESTS := test/real_torch_npu \
	test/device/engines/test_masks.py \
	$(patsubst %,test/device/loader/test_%.py,cpu_scripts exactness installed_host late_batches libraries real_scripts restart)
WHEEL_TOOLS := $(or $(ENVIRONMENTS),$(CURDIR))/.venv-wheels/build
# Where a user who cannot install packages gets the core's libraries.
LIBRARIES := $(ENVIRONMENT)/share/core-libraries
export CPATH := $(if $(CPATH),$(CPATH):)$(LIBRARIES)/include
export LIBRARY_PATH := $(if $(LIBRARY_PATH),$(LIBRARY_PATH):)$(LIBRARIES)/lib
export LD_LIBRARY_PATH := $(if $(LD_LIBRARY_PATH),$(LD_LIBRARY_PATH):)$(LIBRARIES)/lib
export LDFLAGS += -Wl,--disable-new-dtags,-rpath,$(LIBRARIES)/lib
HAS_NPU := import torch, torch_npu; assert torch.npu.is_available()

.PHONY: demo install-tests test test-host test-device test-torch-npu test-stock-video test-processors test-upstream test-versions lint wheels test-wheels

demo: $(STAMP)
	"$(PYTHON)" -m torchvision_npu demo Data

install-tests: $(STAMP)-test

test: test-host test-device

test-host: $(STAMP)-test
	TORCHVISION_NPU_ENGINE= "$(PYTHON)" -m pytest -q $(PARALLEL) test --ignore=test/device

test-device: $(STAMP)-test
	if "$(PYTHON)" -c "$(HAS_NPU)" 2>/dev/null; then echo "On the NPU"; "$(PYTHON)" -m pytest -q test/device; \
	else echo "On the simulated device"; test/simulate "$(PYTHON)" -m pytest -q $(PARALLEL) test/device; fi

# Runs the real torch_npu over the simulated CANN libraries.
test-torch-npu: $(REAL_NPU_STAMP)
	PYTHON="$(REAL_NPU)/bin/python" test/simulate --real-torch-npu python -m pytest -q $(REAL_NPU_TESTS)

# Compares the video readers with those of the last torchvision that has any.
test-stock-video: $(STAMP)-test $(STOCK_VIDEO)
	"$(PYTHON)" test/video/beside_stock_readers.py "$(STOCK_VIDEO)"

# Compares every processor of transformers with stock, in the current release and in 4.57.
test-processors: $(STAMP)-test $(OLD_TRANSFORMERS)
	PYTHONPATH=test "$(PYTHON)" -m processors.contract
	PYTHONPATH="test:$(OLD_TRANSFORMERS)" "$(PYTHON)" -m processors.contract
	PYTHONPATH="$(OLD_TRANSFORMERS)" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$(PYTHON)" -m pytest -q test/processors

# Runs torchvision's own transform tests, and Pillow's tests, with the backend on. ONE_IN=10 runs a tenth of them.
test-upstream: $(STAMP) $(UPSTREAM)
	"$(PYTHON)" -m pip install -q pytest pytest-mock
	"$(PYTHON)" test/upstream/run.py torchvision "$(UPSTREAM)" --one-in $(or $(ONE_IN),1)
	"$(PYTHON)" test/upstream/run.py pillow "$(ENVIRONMENT)/share/pillow-tests" --one-in $(or $(ONE_IN),1)

test-versions:
	test/versions/run

wheels: $(WHEEL_TOOLS)/ready
	"$(WHEEL_TOOLS)/bin/python" wheels/build.py

test-wheels: wheels
	wheels/test

lint: $(STAMP)
	"$(PYTHON)" -m pip install -q ruff mypy av
	"$(PYTHON)" -m ruff check
	"$(PYTHON)" -m ruff format --check
	"$(PYTHON)" -m mypy

$(PYTHON):
	.ci/prerequisites python3 "$(LIBRARIES)"
	python3 -m venv "$(ENVIRONMENT)"

$(STAMP): $(INSTALLED_FROM) | $(PYTHON)
	.ci/prerequisites "$(PYTHON)" "$(LIBRARIES)"
	"$(PYTHON)" -m pip install -e .
	touch "$@"

# torch_npu asks for torch's CPU build, which PyPI lacks on x86-64, and does not declare PyYAML.
$(REAL_NPU_STAMP): $(INSTALLED_FROM)
	test -d "$(REAL_NPU)" || python3 -m venv "$(REAL_NPU)"
	"$(REAL_NPU)/bin/python" -m pip install -q torch==2.7.1 torchvision==0.22.1 pyyaml -e ".[test]"
	"$(REAL_NPU)/bin/python" -m pip install -q --no-deps torch_npu==2.7.1.post4
	touch "$@"

$(STOCK_VIDEO): | $(PYTHON)
	"$(PYTHON)" -m pip install -q --no-deps --target "$@" torchvision==0.25.0

$(OLD_TRANSFORMERS): | $(PYTHON)
	"$(PYTHON)" -m pip install -q --no-deps --target "$@" "transformers==4.57.*" "huggingface_hub<1" "tokenizers==0.22.*"

# It holds only Python and data, so one build serves every machine. By its URL it comes without dependencies.
$(UPSTREAM):
	micromamba create -q -y -p "$@" https://conda.anaconda.org/conda-forge/linux-64/$(UPSTREAM_PACKAGE)

$(WHEEL_TOOLS)/ready: Makefile
	@command -v micromamba >/dev/null || { echo "Building wheels needs micromamba on PATH." >&2; exit 1; }
	micromamba create -q -y --override-channels -c conda-forge -p "$(WHEEL_TOOLS)" python=3.11 pip \
		gcc_impl_linux-64=14 gcc_impl_linux-aarch64=14 sysroot_linux-64=2.17 sysroot_linux-aarch64=2.17
	"$(WHEEL_TOOLS)/bin/python" -m pip install -q --root-user-action ignore \
		"auditwheel>=6.8" "build>=1.4" "patchelf>=0.19" "setuptools>=77" wheel
	touch "$@"

$(STAMP)-test: $(INSTALLED_FROM) | $(PYTHON)
	.ci/prerequisites "$(PYTHON)" "$(LIBRARIES)"
	"$(PYTHON)" -m pip install -q -e ".[test]"
	touch "$(STAMP)" "$@"
