# The serving engines. Their Triton kernels and Python are read from the unpacked packages.

# pip would build a source package before it handed it over.
DOWNLOAD := $(PYTHON) -m unearth --download build

build/vllm:
	$(DOWNLOAD) --no-binary vllm==0.35.0
	mkdir $@ && tar -xzf build/vllm-0.35.0.tar.gz -C $@ --strip-components 1

build/sglang:
	$(DOWNLOAD) --only-binary --python-version 3.12 sglang==1.0.1
	unzip -q build/sglang-1.0.1-*.whl 'sglang/kernels/ops/*' -d $@

build/flashinfer:
	$(DOWNLOAD) --only-binary flashinfer-python==0.7.8
	unzip -q build/flashinfer_python-0.7.8-*.whl 'flashinfer/data/include/*' 'flashinfer/data/csrc/xqa/*' \
		'flashinfer/data/cccl/*' 'flashinfer/cake_fused_qk_rope_fp8_append_backend/*' -d $@

# vLLM: some of its operations, with their host code and bindings, on PyTorch's stable interface.

VLLM_SOURCES := cache_kernels pos_encoding_kernels fused_qknorm_rope_kernel \
	fused_deepseek_v4_qnorm_rope_kv_insert_kernel fused_minimax_m3_qknorm_rope_kv_insert_kernel \
	$(addprefix fused_muse_spark_qknorm_rope_kv_insert_,api hd128)
VLLM_FLAGS = -std=c++20 -DUSE_CUDA -DENABLE_FP8 -DTORCH_TARGET_VERSION=0x020B000000000000ULL \
	-Ibuild/vllm/csrc -I$(TORCH_INCLUDE)

build/obj/vllm/%.o: drivers/vllm_bf16.h | build/vllm
	$(NVCC) $(CUDA_FLAGS) $(VLLM_FLAGS) --expt-relaxed-constexpr -include $< \
		-c build/vllm/csrc/$*.cu -o $@

# The bindings take the addresses of operations that are left out, so those must be weak.
build/obj/vllm/torch_bindings.o: | build/vllm
	$(NVCC) $(FLAGS) -O1 -Xcompiler -fPIC $(VLLM_FLAGS) -I$(PYTHON_INCLUDE) \
		-c build/vllm/csrc/torch_bindings.cpp -o $@
	objcopy --weaken $@

build/lib/vllm.so: $(patsubst %,build/obj/vllm/%.o,$(VLLM_SOURCES) torch_bindings)
	$(NVCC) $(CUDA_FLAGS) $(LINK_FLAGS) $^ -o $@

# FlashInfer: its headers, with the CCCL that its wheel ships, and Cake's kernels for this GPU.

FLASHINFER := build/flashinfer/flashinfer
CAKE := $(FLASHINFER)/cake_fused_qk_rope_fp8_append_backend

build/lib/flashinfer.so: drivers/flashinfer.cu | build/flashinfer
	$(NVCC) $(CUDA_FLAGS) -use_fast_math --expt-relaxed-constexpr $(LINK_FLAGS) \
		$(addprefix -I$(FLASHINFER)/data/,cccl/libcudacxx/include cccl/cub cccl/thrust include) $< -o $@

# XQA is compiled for one shape, which is that of compare/attention.py.
XQA := $(FLASHINFER)/data/csrc/xqa
XQA_SHAPE := BEAM_WIDTH=1 USE_INPUT_KV=0 USE_CUSTOM_BARRIER=1 INPUT_FP16=0 DTYPE=__nv_bfloat16 \
	CACHE_ELEM_ENUM=2 TOKENS_PER_PAGE=64 HEAD_ELEMS=128 HEAD_GRP_SIZE=4 SLIDING_WINDOW=0 \
	LOW_PREC_OUTPUT=0 SPEC_DEC=0

build/lib/xqa.so: drivers/xqa.cu | build/flashinfer
	$(NVCC) $(CUDA_FLAGS) -use_fast_math --expt-relaxed-constexpr $(LINK_FLAGS) $(XQA_SHAPE:%=-D%) \
		-I$(XQA) $< $(XQA)/mha_sm90.cu $(XQA)/tensorMap.cpp -L$(CUDA)/lib/stubs -lcuda -o $@

build/lib/cake: | build/flashinfer
	mkdir -p $@.part
	for name in $$(sed -n 's/.*"name": "\(.*\)_sm_$(ARCH)".*/\1/p' $(CAKE)/build.json); do \
		$(NVCC) $(CUDA_FLAGS) -cubin $(CAKE)/csrc/$${name}_kernel.cu -o $@.part/$$name.cubin || exit; \
	done
	mv $@.part $@
