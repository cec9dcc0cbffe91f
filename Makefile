# Needs only Python 3.11 or later and make.
PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python
LOWEST := .venv/lowest
# There are more workers than cores, since many tests wait.
QUICK := --numprocesses 5 --dist worksteal --ignore tests/conformance -m 'not (model or slow or browser)'
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Without cached bytecode, every start of txi or PyTorch compiles it all again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo benchmark conformance catalog docs test test-lowest lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	@# The PyTorch that fits this machine is far smaller on one without a GPU, but its index may be out of reach.
	UV_HTTP_RETRIES=0 $(UV) --torch-backend auto torch 2>/dev/null || $(UV) torch
	$(UV) --editable '.[builtin,kubernetes,dev]'
	touch $@

demo: install
	$(BIN)/txi bench HuggingFaceTB/SmolLM2-135M-Instruct --engine builtin
	$(BIN)/txi bench sentence-transformers/all-MiniLM-L6-v2 --engine builtin

# Repeats the figures in docs/development.md. For one scenario: make benchmark ARGS='--part steady_state --only equal_64'
benchmark: install
	$(BIN)/python -m benchmarks $(ARGS)

conformance: install
	$(if $(ENGINE),,$(error name an engine: make conformance ENGINE=tgi [IMAGE=...] [RUNTIME=process]))
	TXI_CONFORMANCE_ENGINE=$(ENGINE) TXI_CONFORMANCE_IMAGE=$(IMAGE) TXI_CONFORMANCE_RUNTIME=$(RUNTIME) \
		$(BIN)/pytest --verbose tests/conformance $(ARGS)

catalog: install
	$(if $(and $(ENGINE),$(SOURCE)),,$(error name an engine and its source: make catalog ENGINE=tei SOURCE=... [TRANSFORMERS=...] [WRITE=VERSION]))
	$(BIN)/python -m tests.conformance.catalogs $(ENGINE) "$(SOURCE)" \
		$(if $(TRANSFORMERS),--transformers "$(TRANSFORMERS)") $(if $(WRITE),--write $(WRITE))

docs: install
	$(BIN)/python docs/make_reference.py

test: install
	$(BIN)/pytest $(QUICK) $(ARGS)

# The same tests on the lowest version of each dependency that pyproject.toml allows, without PyTorch.
test-lowest: $(LOWEST)/installed
	PATH="$(CURDIR)/$(LOWEST)/bin:$$PATH" TXI_TEST_STRICT= $(LOWEST)/bin/pytest $(QUICK) $(ARGS)

$(LOWEST)/installed: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	printf '%s\n' torch transformers >$(LOWEST)/excluded
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --excludes $(LOWEST)/excluded \
		--editable '.[builtin,kubernetes,pandas,parquet]'
	@# The test tools come in their newest versions, but may not change what is installed.
	$(BIN)/uv pip freeze --quiet --python $(LOWEST) --exclude-editable >$(LOWEST)/pinned
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/pinned --editable '.[dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict txi_backend
	$(BIN)/lint-imports --no-cache
