// Builds the graph that llama.cpp would, so that ggml applies its own fusions and CUDA graphs.

#include <algorithm>
#include <string_view>

#include "driver.h"
#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "ggml-cuda.h"
#include "ggml-cuda/common.cuh"

namespace {

constexpr size_t MAX_TENSORS = 4096;

ggml_type type_named(std::string_view name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const char* candidate = ggml_type_name(ggml_type(type));
        if (candidate && name == candidate) return ggml_type(type);
    }
    GGML_ABORT("ggml has no type %s", name.data());
}

// The same memory with each token's heads as one row, which is what `set_rows` takes.
View as_rows(const View& view) {
    if (view.rank == 2) return view;
    return {view.data,
            view.dtype,
            2,
            {view.shape[0], view.shape[1] * view.shape[2]},
            {view.strides[0], view.strides[2]}};
}

class Graph {
  public:
    explicit Graph(cudaStream_t stream)
        : backend(ggml_backend_cuda_init(0)),
          device_memory(ggml_backend_alloc_buffer(backend.get(), 1)),
          context(ggml_init({MAX_TENSORS * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr,
                             /*no_alloc=*/true})),
          graph(ggml_new_graph(context.get())) {
        own_stream() = stream;
    }

    // Keeps ggml from destroying the caller's stream.
    ~Graph() { own_stream() = nullptr; }

    bool add(const Call& call) {
        ggml_context* ctx = context.get();
        const std::string_view op = call.op;
        if (op == "cpy") {
            expand(ggml_cpy(ctx, leaf(call.src), leaf(call.dst)));
        } else if (op == "set" && call.base.data) {
            ggml_tensor* base = leaf(call.base);
            expand(at(call.dst.data, ggml_set_2d(ctx, base, leaf(call.src), base->nb[1], 0)));
        } else if (op == "set") {
            ggml_tensor* dst = leaf(call.dst);
            expand(at(dst->data, ggml_set_2d_inplace(ctx, dst, leaf(call.src), dst->nb[1], 0)));
        } else if (op == "set_rows") {
            scatter(call, leaf(as_rows(call.src)), call.dst);
        } else if (op == "rope") {
            expand(rotate(call, call.src, call.k_norm, call.dst));
        } else if (op == "rope_set_rows") {
            store_keys(call);
        } else if (op == "append_kv") {
            expand(rotate(call, call.q, call.q_norm, call.q_out));
            store_keys(call);
            scatter(call, leaf(as_rows(call.v)), call.v_cache);
        } else {
            return false;
        }
        return true;
    }

    bool launch() {
        return ggml_backend_graph_compute_async(backend.get(), graph) == GGML_STATUS_SUCCESS;
    }

  private:
    cudaStream_t& own_stream() {
        return static_cast<ggml_backend_cuda_context*>(backend->context)->streams[0][0];
    }

    void expand(ggml_tensor* output) { ggml_build_forward_expand(graph, output); }

    // ggml can't adopt device memory, and only asks a tensor's buffer which device it is on.
    ggml_tensor* at(void* data, ggml_tensor* tensor) {
        tensor->data = data;
        tensor->buffer = device_memory.get();
        return tensor;
    }

    ggml_tensor* leaf(const View& view) {
        int64_t sizes[GGML_MAX_DIMS];
        std::reverse_copy(view.shape, view.shape + view.rank, sizes);
        ggml_tensor* tensor =
            ggml_new_tensor(context.get(), type_named(view.dtype), int(view.rank), sizes);
        std::reverse_copy(view.strides, view.strides + view.rank, tensor->nb);
        return at(view.data, tensor);
    }

    ggml_tensor* rotate(const Call& call, const View& src, const View& weight, const View& dst) {
        ggml_context* ctx = context.get();
        ggml_tensor* x = leaf(src);
        if (weight.data) {
            x = at(call.scratch.data, ggml_rms_norm(ctx, x, call.norm_eps));
            x = at(call.scratch.data, ggml_mul(ctx, x, leaf(weight)));
        }
        return at(dst.data,
                  ggml_rope_ext(ctx, x, leaf(call.positions), nullptr, int(x->ne[0]),
                                GGML_ROPE_TYPE_NEOX, 0, float(call.rope_base), 1, 0, 1, 32, 1));
    }

    void scatter(const Call& call, ggml_tensor* rows, const View& cache) {
        ggml_tensor* dst = leaf(as_rows(cache));
        expand(at(cache.data, ggml_set_rows(context.get(), dst, rows, leaf(call.rows))));
    }

    // Rope, view, set_rows: the sequence that ggml fuses where the cache's type allows.
    void store_keys(const Call& call) {
        ggml_tensor* k = rotate(call, call.src, call.k_norm, call.scratch);
        ggml_tensor* rows =
            ggml_view_2d(context.get(), k, k->ne[0] * k->ne[1], k->ne[2], k->nb[2], 0);
        scatter(call, at(k->data, rows), call.dst);
    }

    ggml_backend_ptr backend;
    ggml_backend_buffer_ptr device_memory;
    ggml_context_ptr context;
    ggml_cgraph* graph;
};

void log_problems(ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

// Never destroyed at exit, when the CUDA runtime may already be gone.
Graph* current = nullptr;

}  // namespace

const char* driver_prepare(const Call* calls, uint64_t count, cudaStream_t stream) {
    ggml_log_set(log_problems, nullptr);
    delete current;
    current = new Graph(stream);
    for (uint64_t i = 0; i < count; i++) {
        if (!current->add(calls[i])) return "ggml has no such operation";
    }
    return nullptr;
}

const char* driver_launch() { return current->launch() ? nullptr : "ggml's graph failed"; }
