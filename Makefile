PYTHON ?= python3
BIN := .venv/bin
# ExecuTorch is installed for its headers and library alone, without what it asks for.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --constraint constraints.txt
# pip would compile every file on one core. These are left out when all cores compile the others.
UNUSED_MODULES := /tests?/|/testing/_internal/|/mypyc?/|/executorch/(backends|examples|extension)/
# The tests start hundreds of processes, in each of which OpenBLAS would start a thread pool.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist loadgroup
# npm writes this file last.
TFJS_STAMP := examples/tfjs/node_modules/.package-lock.json
LOWEST_TESTS := configuration discards_and_shards many_machines numpy outputs pytest_plugin reports \
	reports_merging strategies
# These need PyTorch, or compare text that depends on the version of msgspec.
LOWEST_FILTER := not torch_tensor and not on_meta and not published_schema

# The tests that run at full size, and under more seeds, if OTHER_SEEDS is set.
SOAK_TESTS := tests/adapters tests/conformance tests/fuzz tests/reports/test_baselines.py
QUICK_TESTS := conformance tests/reference_impl tests/api tests/cli tests/fuzz/test_engine.py \
	tests/reports/test_reports.py tests/adapters/test_numpy.py

.PHONY: demo test pytest quick test-lowest lint bytecode browser soak benchmark pictures ecosystem \
	kernels layered mutation

demo: .venv/core.stamp
	$(BIN)/opconform run $$($(BIN)/opconform targets --installed) --baseline builtin --json report.json $(FLAGS)

# pip and the linters use one core, so apt, npm and the tests run alongside them.
test:
	$(MAKE) --no-print-directory --jobs=2 bytecode browser $(TFJS_STAMP)
	$(MAKE) --no-print-directory --jobs=2 lint pytest

pytest: .venv/all.stamp $(TFJS_STAMP)
	$(PYTEST)

quick: lint bytecode
	$(PYTEST) $(QUICK_TESTS)

# Tests with the lowest version of each dependency that pyproject.toml allows. It needs Python 3.11.
test-lowest: .venv/lowest.stamp
	.venv/lowest/bin/opconform run --engine hypothesis --cases 50
	.venv/lowest/bin/pytest -n auto -k '$(LOWEST_FILTER)' $(LOWEST_TESTS:%=tests/*/test_%.py)

lint: .venv/all.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the project again.
bytecode: .venv/all.stamp
	$(BIN)/python -m compileall -q adapters conformance fuzz opconform reference_impl reports

# The tests of the HTML report need Chromium.
browser:
	.ci/install_browser

soak: bytecode $(TFJS_STAMP)
	OTHER_SEEDS=20 $(PYTEST) $(SOAK_TESTS)

benchmark: .venv/all.stamp browser
	$(INSTALL) --editable '.[benchmarks]'
	$(BIN)/python benchmarks/speed
	$(BIN)/python benchmarks/speed runtimes
	$(BIN)/python benchmarks/operators.py opcheck zoo second-zoo pytorch
	$(BIN)/python benchmarks/opcheck_parity.py
	$(BIN)/python benchmarks/ops_speed.py small corpus
	$(BIN)/python benchmarks/triton_speed.py
	$(BIN)/python benchmarks/runtime_kernels.py
	$(BIN)/python benchmarks/cover.py speed shipped nodes
	$(BIN)/python benchmarks/wire.py speed plugin statuses
	$(BIN)/python benchmarks/reports.py speed browser

# Regenerates the pictures of the HTML report in docs/.
pictures: .venv/all.stamp browser
	$(BIN)/python benchmarks/reports.py pictures

# Installs five operator libraries in two more environments, unless FLAGS has --python for them.
ecosystem: .venv/core.stamp
	$(BIN)/python benchmarks/ecosystem $(FLAGS)

# Installs releases of two Triton libraries under .venv/kernels.
kernels: .venv/all.stamp
	$(BIN)/python benchmarks/ecosystem/kernels.py $(FLAGS)

# Checks the schema registry of the ONNX Runtime source tree in SOURCE, and faults injected in a copy.
layered: .venv/core.stamp
	$(if $(SOURCE),,$(error name an ONNX Runtime source tree, as in `make layered SOURCE=DIR`))
	$(BIN)/opconform run onnxruntime -o source="$(SOURCE)" --rule 'opset.*' --baseline builtin $(FLAGS)
	$(BIN)/python benchmarks/layered_faults.py "$(SOURCE)"

mutation: .venv/all.stamp
	$(INSTALL) --editable '.[mutation]'
	$(BIN)/python benchmarks/mutation --fresh

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[onnxruntime]'
	$(INSTALL) --no-deps executorch
	touch $@

.venv/all.stamp: .venv/core.stamp
	$(INSTALL) --editable '.[dev,triton]'
	$(INSTALL) onnxscript apache-tvm-ffi catalogue
	$(INSTALL) --no-deps pyarrow tinygrad liger-kernel ruamel.yaml ruamel.yaml.clib tabulate
	$(BIN)/python -m compileall -qq -j 0 -x '$(UNUSED_MODULES)' .venv/lib || true
	touch $@

$(TFJS_STAMP): examples/tfjs/package-lock.json
	$(if $(shell command -v npm),,$(error the tests need Node.js 18 or newer and npm, as from `apt-get install nodejs npm`))
	npm ci --prefix examples/tfjs --ignore-scripts --no-audit --no-fund --loglevel=error

.venv/lowest.stamp: pyproject.toml .ci/lowest_requirements.py | $(BIN)/pip
	$(PYTHON) -m venv --clear .venv/lowest
	$(PYTHON) .ci/lowest_requirements.py onnxruntime > .venv/lowest/requirements.txt
	.venv/lowest/bin/pip install --quiet --requirement .venv/lowest/requirements.txt \
		--editable . jsonschema markdown-it-py
	touch $@
