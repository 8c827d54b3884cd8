# llama.cpp with kvrope's hook. `build` and `test` configure this; see docs/llama-cpp.md.
cmake_minimum_required(VERSION 3.21)
project(kvrope-llama C CXX)

set(LLAMA_SOURCE "" CACHE PATH "A llama.cpp checkout, which patch.py has patched if GGML_CUDA is on")
find_package(kvrope CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(BUILD_SHARED_LIBS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_subdirectory(${LLAMA_SOURCE} llama.cpp EXCLUDE_FROM_ALL)

# ggml's own suite needs none of what the rest of llama.cpp's tests would bring in.
add_executable(test-backend-ops ${LLAMA_SOURCE}/tests/test-backend-ops.cpp)
target_link_libraries(test-backend-ops PRIVATE ggml Threads::Threads)

# `test` builds with this type, which optimises only what ggml's suite spends its time in. As in a
# release, the assertions are off: stock ggml fails one when Phi-3 has a quantised cache.
if(CMAKE_BUILD_TYPE STREQUAL Checks)
    foreach(target ggml-base ggml-cpu test-backend-ops)
        target_compile_options(${target} PRIVATE -O1 -DNDEBUG -w)
    endforeach()
endif()

add_subdirectory(backend)

set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
include_directories(SYSTEM ${LLAMA_SOURCE}/ggml/src)
include_directories(common)

# A library of its own, so that changing it doesn't mean compiling ggml-cuda again.
add_library(kvrope-llama
    hook/attention.cpp hook/call.cpp hook/device.cpp hook/lane.cpp hook/layer.cpp hook/miniature.cpp
    hook/order.cpp hook/pass.cpp hook/report.cpp hook/trial.cpp)
target_include_directories(kvrope-llama PUBLIC hook)
target_link_libraries(kvrope-llama PUBLIC kvrope::kvrope ggml-base)

if(GGML_CUDA)
    set_property(SOURCE ${LLAMA_SOURCE}/ggml/src/ggml-cuda/ggml-cuda.cu TARGET_DIRECTORY ggml-cuda
        APPEND PROPERTY COMPILE_DEFINITIONS GGML_KVROPE)
    target_link_libraries(ggml-cuda PRIVATE kvrope-llama)
    # kvrope opens NVRTC by name. With the toolkit's own already loaded, no search path matters.
    find_package(CUDAToolkit REQUIRED)
    target_link_libraries(kvrope-llama PRIVATE -Wl,--no-as-needed CUDA::nvrtc)
endif()

add_executable(kvrope-compare tests/compare.cpp)
target_compile_options(kvrope-compare PRIVATE -Wno-deprecated-declarations)
target_link_libraries(kvrope-compare PRIVATE kvrope-llama llama ${CMAKE_DL_LIBS})

# It fills a cache through llama.cpp's internals, so it fits only the pinned version.
add_executable(kvrope-speed EXCLUDE_FROM_ALL measure/speed.cpp)
target_include_directories(kvrope-speed SYSTEM PRIVATE ${LLAMA_SOURCE}/src)
target_link_libraries(kvrope-speed PRIVATE llama ${CMAKE_DL_LIBS})
