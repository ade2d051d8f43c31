# Each target sets up what it needs in .venv. Pass flags as in `make bench ARGS=--help`.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := build/inplace

export PATH := $(VENV)/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python

.PHONY: demo test bench build clean

demo: build
	$(VENV)/bin/python examples/train.py $(ARGS)

test: .venv/requirements-dev.installed build
	$(VENV)/bin/python -m pytest $(ARGS)

bench: build
	$(VENV)/bin/python benchmarks/layers.py $(ARGS)

build: $(BUILD)/build.ninja | .venv/requirements.installed
	$(VENV)/bin/cmake --build $(BUILD)

clean:
	rm -rf build dist python/*.egg-info python/tileconv/*.so python/tileconv/built_for_torch.txt

$(BUILD)/build.ninja: | .venv/requirements.installed
	$(VENV)/bin/cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(VENV)/bin/python

.venv/requirements-dev.installed: .venv/requirements.installed

.venv/%.installed: %.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -r $<
	touch $@
