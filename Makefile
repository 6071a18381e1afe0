PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Only the modules in use are compiled, as they are first imported. Compiling all takes a minute.
unexport PYTHONDONTWRITEBYTECODE

# Some Hub mirrors advise a timeout so large that the HTTP client overflows.
ifeq ($(shell test "$${HF_HUB_ETAG_TIMEOUT:-0}" -gt 86400 && echo large),large)
export HF_HUB_ETAG_TIMEOUT := 86400
endif

.PHONY: benchmark demo test lint pytest chromium publish-recipes

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/st-hardneg demo

benchmark: $(VENV)/installed
	$(BIN)/python benchmarks/speed.py $(OPTIONS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The audit page is tested in a browser.
ifneq ($(shell command -v chromium),)
chromium:
else ifeq ($(shell command -v apt-get >/dev/null && id -u),0)
chromium:
	apt-get update -qq && apt-get install -y -qq chromium
else
chromium: $(VENV)/installed
	$(BIN)/playwright install chromium
endif

# glibc would hand each large tensor back to the kernel, which costs the tests a quarter of their time.
pytest: chromium $(VENV)/installed
	OMP_NUM_THREADS=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000 $(BIN)/pytest -q -n 2 --dist loadfile

test:
	$(MAKE) -j 2 lint pytest

publish-recipes: $(VENV)/installed
	$(if $(NAMESPACE),,$(error Name the Hub namespace: make publish-recipes NAMESPACE=my-org))
	$(BIN)/st-hardneg publish-recipes '$(NAMESPACE)'
