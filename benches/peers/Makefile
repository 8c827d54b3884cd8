# Builds all that compare/ times into build/, the peers from their published packages.
# docs/benchmarking.md lists the tools that it needs, among which is no GPU.

NVCC ?= nvcc
ARCH ?= 90a
PYTHON ?= python3
TORCH_INCLUDE ?= $(shell $(PYTHON) -c 'import torch; print(torch.__path__[0])')/include
PYTHON_INCLUDE ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')

CUDA := $(dir $(shell command -v $(NVCC)))..
FLAGS := -DNDEBUG -I../../integrations/c/include
CUDA_FLAGS := $(FLAGS) -O3 -gencode arch=compute_$(ARCH),code=sm_$(ARCH) -Xcompiler -fPIC
# PyPI's nvcc looks for its libraries in lib64, and ships them in lib. The kernels that are left
# out stay undefined, so libraries are bound lazily.
LINK_FLAGS := -shared -Xlinker -s -Xlinker -zlazy -L$(CUDA)/lib

.PHONY: all kvrope
.SECONDARY:
all: kvrope build/sglang $(addprefix build/lib/,ggml-cuda.so ggml-vulkan.so vllm.so flashinfer.so xqa.so cake)

$(shell mkdir -p build/bin build/lib $(addprefix build/obj/,ggml vllm vulkan))

include make/ggml.mk make/engines.mk

# Its C interface, and the command that times its WGSL.
kvrope:
	cargo build --release --package kvrope-c --package kvrope --target-dir ../../target
	cp ../../target/release/libkvrope_c.so build/lib/kvrope.so
	cp ../../target/release/kvrope build/bin/
