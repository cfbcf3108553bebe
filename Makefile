# uv finds or downloads this Python. For a specific interpreter: make demo PYTHON=/path/to/python3.14
PYTHON := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
RUNS ?= runs

LOCAL_UV := .venv-uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
# Trust the system's certificates, as pip does. SSL_CERT_FILE overrides them.
export UV_SYSTEM_CERTS ?= true
# In seconds. PyTorch's wheels are large.
export UV_HTTP_TIMEOUT ?= 300

.PHONY: demo test lint installs arm64 zoo schemas constraints

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

installs: $(VENV)/.dev
	bash .ci/installs $(BIN)

arm64: .venv-arm64/python

zoo: $(VENV)-zoo/.zoo
	$(VENV)-zoo/bin/python -m benchmarks.zoo --models $(RUNS)/zoo/models --run $(RUNS)/zoo/run

schemas: $(VENV)/.core
	for kind in plan lock profile recipe sweep; do $(BIN)/planc schema $$kind > schemas/$$kind.schema.json; done
	$(BIN)/python scripts/operator_table.py docs/operators.md

constraints: | $(filter $(LOCAL_UV),$(UV))
	$(UV) pip compile -q --python $(PYTHON) --universal --all-extras --upgrade --no-header --no-annotate \
		pyproject.toml -o constraints.txt

$(LOCAL_UV):
	sh scripts/install_uv.sh .venv-uv

$(VENV)/.python $(VENV)-zoo/.python: .python-version | $(filter $(LOCAL_UV),$(UV))
	$(UV) venv -q --no-project --seed --allow-existing --python $(PYTHON) $(@D)
	touch $@

$(VENV)/.core: pyproject.toml constraints.txt $(VENV)/.python
	$(UV) pip install -q --python $(BIN)/python --compile-bytecode -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(UV) pip install -q --python $(BIN)/python -c constraints.txt -r pyproject.toml --all-extras
	touch $@

.venv-arm64/python: constraints.txt .python-version | $(filter $(LOCAL_UV),$(UV))
	UV=$(UV) sh scripts/create_arm64_python.sh $(@D)

$(VENV)-zoo/.zoo: pyproject.toml benchmarks/requirements.txt $(VENV)-zoo/.python
	$(UV) pip install -q --python $(@D)/bin/python -e '.[torch,plots]' -r benchmarks/requirements.txt
	touch $@
