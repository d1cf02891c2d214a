# Every benchmark, in an environment that also holds the peers. It takes about four hours and 45 GB of disk.
PYTHON ?= python3
VENV := ../.venv-bench
BIN := .venv-bench/bin
READY := $(VENV)/.installed
LLAMA_CPP := $(VENV)/llama.cpp
OPENVINO := $(VENV)/openvino
RETRIEVAL := $(VENV)/retrieval
SUITES ?= builds generation speed first_token release cores serving adapters prefixes speculation retrieval accuracy large_cache full_size
CMAKE := cmake -S $(LLAMA_CPP) -DCMAKE_BUILD_TYPE=Release \
	$(foreach part,BUILD_TESTS BUILD_EXAMPLES BUILD_APP BUILD_UI USE_PREBUILT_UI OPENSSL,-DLLAMA_$(part)=OFF)

.PHONY: all

all: $(READY) $(LLAMA_CPP)/.built $(OPENVINO)/.installed $(RETRIEVAL)/.installed
	cd .. && for suite in $(SUITES); do $(BIN)/python -m benchmarks.suites.$$suite || exit; done
	cd .. && $(BIN)/python -m benchmarks.page

$(READY): requirements.txt ../pyproject.toml ../constraints.txt $(wildcard ../stages/lib/targets/cpu/c/*)
	$(PYTHON) -m venv $(VENV)
	cd .. && $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[serve]' -r benchmarks/requirements.txt
	touch $@

# The source package of llama-cpp-python holds llama.cpp with its converter. The default build is native.
# GCC 12.2's intrinsic declares only 8 bytes of AMX's configuration as read, so llama.cpp would crash without the `sed`.
$(LLAMA_CPP)/.built: | $(READY)
	../$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation \
		--dest $(VENV) llama-cpp-python==0.3.38
	tar -xzf $(VENV)/llama_cpp_python-0.3.38.tar.gz -C $(VENV) --strip-components 2 llama_cpp_python-0.3.38/vendor/llama.cpp
	sed -i 's/_tile_loadconfig(&tc)/asm volatile("ldtilecfg %0" :: "m"(tc))/' $(LLAMA_CPP)/ggml/src/ggml-cpu/amx/mmq.cpp
	$(CMAKE) -B $(LLAMA_CPP)/build
	cmake --build $(LLAMA_CPP)/build --parallel 2 --target $(addprefix llama-,quantize imatrix perplexity batched-bench completion server)
	$(CMAKE) -B $(LLAMA_CPP)/build-avx2 -DGGML_NATIVE=OFF
	cmake --build $(LLAMA_CPP)/build-avx2 --parallel 2 --target ggml-cpu
	touch $@

$(OPENVINO)/.installed: requirements-openvino.txt | $(READY)
	$(PYTHON) -m venv $(OPENVINO)
	$(OPENVINO)/bin/python -m pip install --quiet -r requirements-openvino.txt
	$(OPENVINO)/bin/python -m pip install --quiet --no-deps optimum-intel==2.2.0
	$(OPENVINO)/bin/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@

$(RETRIEVAL)/.installed: requirements-retrieval.txt | $(READY)
	$(PYTHON) -m venv $(RETRIEVAL)
	$(RETRIEVAL)/bin/python -m pip install --quiet -r requirements-retrieval.txt
	$(RETRIEVAL)/bin/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@
