# ggml, from the pinned llama.cpp: the core, and only those kernels that the workloads reach.

GGML := build/llama.cpp/ggml
GGML_FLAGS := -I$(GGML)/include -I$(GGML)/src -D_GNU_SOURCE -DGGML_SCHED_MAX_COPIES=4
GGML_SOURCES := $(GGML)/src/ggml-version.h
GGML_CORE := $(patsubst %,build/obj/ggml/%.o,ggml.c ggml.cpp ggml-alloc.c ggml-quants.c \
	ggml-backend.cpp ggml-backend-meta.cpp ggml-threading.cpp)

$(GGML_SOURCES):
	../../integrations/llama.cpp/fetch build/llama.cpp
	sed -E 's/@GGML_VERSION_MAJOR@/1/; s/@[A-Z_]+@/0/' $@.in > $@

build/obj/ggml/%.c.o: $(GGML_SOURCES)
	$(CC) $(FLAGS) -O1 -fPIC $(GGML_FLAGS) -c $(GGML)/src/$*.c -o $@

build/obj/ggml/%.cpp.o: $(GGML_SOURCES)
	$(CXX) $(FLAGS) -O1 -fPIC $(GGML_FLAGS) -c $(GGML)/src/$*.cpp -o $@

# CUDA

GGML_CUDA := ggml-cuda rope set-rows set cpy batch-copy norm binbcast fattn \
	$(addprefix template-instances/fattn-vec-instance-,q8_0-q8_0 q4_0-q4_0)
# Attention has a switch for each pair of types.
ATTENTION_TYPES := F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 F8_E4M3
ATTENTION_PAIRS := $(foreach k,$(ATTENTION_TYPES),$(ATTENTION_TYPES:%=$(k)_%))
TIMED_PAIRS := Q8_0_Q8_0 Q4_0_Q4_0
GGML_CUDA_FLAGS := $(CUDA_FLAGS) $(GGML_FLAGS) -DGGML_CUDA_USE_GRAPHS -DGGML_CUDA_NO_VMM \
	-use_fast_math -extended-lambda -DGGML_CUDA_FA_QUANTS='"$(TIMED_PAIRS)"' \
	$(foreach pair,$(ATTENTION_PAIRS),-DGGML_CUDA_FA_$(pair)=$(if $(filter $(pair),$(TIMED_PAIRS)),1,0))

build/obj/ggml/%.cu.o: $(GGML_SOURCES)
	mkdir -p $(@D)
	$(NVCC) $(GGML_CUDA_FLAGS) -c $(GGML)/src/ggml-cuda/$*.cu -o $@

build/lib/ggml-cuda.so: drivers/ggml_cuda.cu drivers/ggml_graph.h $(GGML_CORE) \
		$(GGML_CUDA:%=build/obj/ggml/%.cu.o)
	$(NVCC) $(GGML_CUDA_FLAGS) $(LINK_FLAGS) $(filter-out %.h,$^) -o $@

# Vulkan

VULKAN := $(GGML)/src/ggml-vulkan
SPIRV := build/obj/vulkan
VULKAN_HOST := ggml-vulkan ggml-vulkan-buffers ggml-vulkan-comm ggml-vulkan-debug
SHADERS := rope_neox copy_to_quant
SHADER_LIST := $(SPIRV)/ggml-vulkan-shaders.hpp

$(SPIRV)/generate: $(GGML_SOURCES)
	$(CXX) -pthread $(VULKAN)/vulkan-shaders/vulkan-shaders-gen.cpp -o $@

$(SHADER_LIST): $(SPIRV)/generate
	$< --output-dir $(SPIRV) --target-hpp $@

$(SPIRV)/%.comp.cpp: $(SHADER_LIST)
	$(SPIRV)/generate --output-dir $(SPIRV) --target-hpp $< --target-cpp $@ \
		--source $(VULKAN)/vulkan-shaders/$*.comp

# ggml names every shader at its start, and compiles one when it is first used.
$(SPIRV)/unused.cpp: $(SHADER_LIST)
	sed -E 's/\[\]/[1]/; s/^extern (.*);/extern __attribute__((weak)) \1;\n\1 = {};/' $< > $@

$(SPIRV)/%.o: $(SHADER_LIST)
	$(CXX) $(FLAGS) -O1 -fPIC $(GGML_FLAGS) -I$(SPIRV) -c $(VULKAN)/$*.cpp -o $@

build/lib/ggml-vulkan.so: drivers/ggml_vulkan.cpp drivers/ggml_graph.h $(GGML_CORE) \
		$(VULKAN_HOST:%=$(SPIRV)/%.o) $(SHADERS:%=$(SPIRV)/%.comp.cpp) $(SPIRV)/unused.cpp
	$(CXX) $(FLAGS) -fPIC $(GGML_FLAGS) $(LINK_FLAGS) $(filter-out %.h,$^) -l:libvulkan.so.1 -o $@
