// The C interface that every timed library presents. compare/native.py and shim/src/lib.rs
// declare the same structures.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// A tensor on the device; absent where `data` is null. Axes go outermost first.
struct View {
    void* data;
    const char* dtype;
    uint64_t rank;
    uint64_t shape[4];
    uint64_t strides[4];  // in bytes
};

// One operation, named as kvrope names it. Rotation is `neox` over the whole head. In
// `append_kv`, `src` is K and `dst` its cache; `set` writes `src` over the top left of `dst`.
struct Call {
    const char* op;
    View src, dst, base, positions, rows, q, q_out, v, v_cache, q_norm, k_norm;
    View scratch;  // for a library's intermediate results: shared by all calls, as in an engine
    double rope_base;
    float norm_eps;
};

// A library holds one list of calls at a time. Both functions return null, or what went wrong.
extern "C" {
const char* driver_prepare(const Call* calls, uint64_t count, cudaStream_t stream);
const char* driver_launch();
}
