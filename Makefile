PYTHON ?= python3
NEWEST_PYTHON ?= python3.15
PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
HAS_DRIVER := $(BIN)/python -c "import sys, ptxgym.runtime.cuda as c; sys.exit(not c.has_driver())"

# Without bytecode, each of the many processes that the tests start would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo grpo test test-short test-long test-models test-operators test-oldest test-newest lint docs graphs outlines model-outlines replay sanitize

# The budget is in episodes, so that a slow machine shows the same rise.
demo: .venv/installed
	$(BIN)/ptxgym train mask-trailing-zeros --agent plain-ppo --evaluations 60000 --show-ptx
	$(BIN)/ptxgym compile examples/block.py --strict

# A few steps of TRL's GRPO with the kernel reward. It downloads 270 MB from Hugging Face.
grpo: build/grpo/installed
	build/grpo/bin/python examples/grpo.py $(OPTIONS)

# The linters keep only one core busy, so they run beside the tests.
test: .venv/installed-for-tests
	$(MAKE) --jobs 2 lint test-short

test-short: .venv/installed-for-tests
	$(BIN)/python $(PYTEST) -m 'not long'

test-long: .venv/installed-for-tests
	$(BIN)/python $(PYTEST) -m 'long and not weights'

# Downloads about 500 MB from Hugging Face. timm needs a torchvision, which picks its own PyTorch.
test-models: build/models/installed
	build/models/bin/python $(PYTEST) tests/nn_ptx/backend/test_models.py \
	    tests/nn_ptx/backend/test_recipes.py tests/benchmarks/test_bench_models.py

# All of PyTorch's operator samples. OPTIONS may be, say, "--backward --dtype bfloat16 --device cuda".
test-operators: .venv/installed-for-tests
	cd tests && ../$(BIN)/python -m support.operators $(OPTIONS)

# Compares the compiler's PTX with that of an earlier commit. A refactoring should change none.
SINCE ?= HEAD
replay: .venv/installed-for-tests
	cd tests && ../$(BIN)/python -m support.replay $(SINCE)

# With each dependency at the lowest version that pyproject.toml allows.
test-oldest: build/oldest/installed
	build/oldest/bin/python $(PYTEST) -m 'not long'

# With the newest Python, and the newest version of each dependency.
test-newest: build/newest/installed
	build/newest/bin/python $(PYTEST) -m 'not long'

build/oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	grep -oE '"[a-z0-9-]+>=[0-9.]+"' $< | grep -v setuptools | tr -d '"' | tr '>' = > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install --quiet --no-compile -c $(@D)/lowest.txt --editable '.[dev]'
	touch $@

build/models/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable '.[dev,models]'
	touch $@

build/grpo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile -c constraints.txt --editable '.[trl]'
	touch $@

build/newest/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports --no-cache

# Needs a GPU. The tests that it leaves out are too slow under these tools, and add no kernel.
# They hang on pytest's workers, so this is one process. The test for leaks passes under them only
# without the host's backtraces, and without those racecheck may die instead of reporting a race.
HEAVY := 2_to_the_31 or 65536 or other_tiles or whole_networks or test_resnet or 100_steps or learns
HEAVY += or a_million or phase_boundary
TOOLS ?= memcheck racecheck
PARTS ?= tests/ptx_kernels tests/nn_ptx tests/attention_sim
SANITIZER := compute-sanitizer --target-processes application-only --report-api-errors no
sanitize: .venv/installed-for-tests
	$(SANITIZER) --tool racecheck --error-exitcode 99 $(BIN)/python tests/support/planted_race.py \
	    > /dev/null; test $$? = 99 || { echo "racecheck missed a planted race"; exit 1; }
	for tool in $(TOOLS); do \
	    $(SANITIZER) --tool $$tool --error-exitcode 1 $(BIN)/python -m pytest $(PARTS) \
	        -k '(cuda or gpu) and not ($(HEAVY) or leak_nothing)' || exit; \
	done

docs: .venv/installed
	$(BIN)/python -m ptxgym.benchmarks.tables docs/*.md
	$(BIN)/python -m ptxgym.benchmarks.pictures docs/images
	cd tests && ../$(BIN)/python -m support.api

# The choices in each of Compile-v0's graphs. It takes about 4 minutes.
outlines: .venv/installed
	$(BIN)/python -c 'import ptxgym.envs.compiling.outlines as x; x.renew_shipped()'

# What each action gains in CompileModel-v0's tasks. It takes about an hour.
model-outlines: .venv/installed
	$(BIN)/python -c 'import ptxgym.agents.scheduling.train_models as x; x.renew_shipped_outlines()'

# Traces CompileModel-v0's tasks. It needs a GPU, since autocast and layouts differ on the CPU.
graphs: build/models/installed
	build/models/bin/python -m ptxgym.benchmarks.cases.families

# PyCUDA builds from source. If that fails, everything still runs on the CPU device.
define install
	$(PYTHON) -m venv .venv
	$(PIP) --editable '$(1)'
	@if $(HAS_DRIVER); then \
	    $(PIP) --editable '.[cuda]' || echo "PyCUDA did not build: see $(BIN)/ptxgym doctor"; \
	fi
	touch .venv/installed $@
endef

.venv/installed: pyproject.toml constraints.txt
	$(call install,.)

.venv/installed-for-tests: pyproject.toml constraints.txt
	$(call install,.[dev])
