// Builds the graph that llama.cpp would for an operation, so that ggml applies its own fusions.
// Rotation is `neox` over the whole head, and `set` writes over the top left of `dst`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "ggml-cpp.h"
#include "kvrope.h"

class Graph {
  public:
    Graph(size_t operations, float rope_base)
        : context(ggml_init({operations * TENSORS * ggml_tensor_overhead() + ggml_graph_overhead(),
                             nullptr, /*no_alloc=*/true})),
          graph(ggml_new_graph(context.get())),
          rope_base(rope_base) {
        ggml_log_set(log_problems, nullptr);
    }
    virtual ~Graph() = default;

    // `scratch` is for intermediate results. All layers share it, as in an engine.
    void add(const kvrope_op& op, const void* scratch) {
        ggml_context* ctx = context.get();
        if (op.kind == KVROPE_OP_CPY) {
            expand(at(op.dst->data, ggml_cpy(ctx, leaf(*op.src), leaf(*op.dst))));
        } else if (op.kind == KVROPE_OP_SET) {
            ggml_tensor* base = leaf(op.base ? *op.base : *op.dst);
            const auto set = op.base ? ggml_set_2d : ggml_set_2d_inplace;
            expand(at(op.dst->data, set(ctx, base, leaf(*op.src), base->nb[1], 0)));
        } else if (op.kind == KVROPE_OP_SET_ROWS) {
            scatter(op, leaf(as_rows(*op.src)), *op.dst);
        } else if (op.kind == KVROPE_OP_ROPE) {
            expand(at(op.dst->data, rotate(op, *op.src, op.stages, scratch)));
        } else if (op.kind == KVROPE_OP_ROPE_SET_ROWS) {
            store_keys(op, at(scratch, rotate(op, *op.src, op.stages, scratch)), *op.dst);
        } else if (op.kind == KVROPE_OP_APPEND_KV) {
            expand(at(op.q_out->data, rotate(op, *op.q, op.q_stages, scratch)));
            store_keys(op, at(scratch, rotate(op, *op.k, op.k_stages, scratch)), *op.k_cache);
            scatter(op, leaf(as_rows(*op.v)), *op.v_cache);
        } else if (op.kind == KVROPE_OP_ATTEND) {
            expand(at(op.out->data, attend(op)));
        } else {
            GGML_ABORT("no graph for an operation of kind %d", op.kind);
        }
    }

    bool launch(ggml_backend* backend) {
        return ggml_backend_graph_compute_async(backend, graph) == GGML_STATUS_SUCCESS;
    }

  private:
    static constexpr size_t TENSORS = 32;

    // Gives `tensor` the memory that stands for the caller's `data`, and returns it.
    virtual ggml_tensor* at(const void* data, ggml_tensor* tensor) = 0;

    static void log_problems(ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    }

    static ggml_type type_of(kvrope_dtype dtype) {
        switch (dtype) {
            case KVROPE_F32:
                return GGML_TYPE_F32;
            case KVROPE_F16:
                return GGML_TYPE_F16;
            case KVROPE_Q8_0:
                return GGML_TYPE_Q8_0;
            case KVROPE_Q4_0:
                return GGML_TYPE_Q4_0;
            case KVROPE_Q5_1:
                return GGML_TYPE_Q5_1;
            case KVROPE_IQ4_NL:
                return GGML_TYPE_IQ4_NL;
            case KVROPE_I32:
                return GGML_TYPE_I32;
            case KVROPE_I64:
                return GGML_TYPE_I64;
            default:
                GGML_ABORT("no type for dtype %d", dtype);
        }
    }

    // The same memory with each token's heads as one row, which is what `set_rows` takes.
    static kvrope_tensor as_rows(kvrope_tensor view) {
        if (view.rank == 3) {
            view.rank = 2;
            view.shape[1] *= view.shape[2];
            view.strides[1] = view.strides[2];
        }
        return view;
    }

    void expand(ggml_tensor* output) { ggml_build_forward_expand(graph, output); }

    ggml_tensor* leaf(const kvrope_tensor& view) {
        int64_t sizes[GGML_MAX_DIMS];
        std::reverse_copy(view.shape, view.shape + view.rank, sizes);
        ggml_tensor* tensor =
            ggml_new_tensor(context.get(), type_of(view.dtype), int(view.rank), sizes);
        std::reverse_copy(view.strides, view.strides + view.rank, tensor->nb);
        return at(view.data, tensor);
    }

    ggml_tensor* rotate(const kvrope_op& op, const kvrope_tensor& src, const kvrope_stages* stages,
                        const void* scratch) {
        ggml_context* ctx = context.get();
        ggml_tensor* x = leaf(src);
        if (stages) {
            x = at(scratch, ggml_rms_norm(ctx, x, stages->eps));
            x = at(scratch, ggml_mul(ctx, x, leaf(*stages->norm_weight)));
        }
        return ggml_rope_ext(ctx, x, leaf(*op.positions), nullptr, int(x->ne[0]),
                             GGML_ROPE_TYPE_NEOX, 0, rope_base, 1, 0, 1, 32, 1);
    }

    // ggml has tokens before heads.
    ggml_tensor* head_major(kvrope_tensor view) {
        std::swap(view.shape[1], view.shape[2]);
        std::swap(view.strides[1], view.strides[2]);
        return leaf(view);
    }

    ggml_tensor* attend(const kvrope_op& op) {
        ggml_tensor* out = ggml_flash_attn_ext(
            context.get(), head_major(*op.q), head_major(*op.k_cache), head_major(*op.v_cache),
            head_major(*op.mask), 1 / std::sqrt(float(op.q->shape[3])), 0, 0);
        ggml_prec_set_acc(out, GGML_PREC_F32);
        return out;
    }

    void scatter(const kvrope_op& op, ggml_tensor* rows, const kvrope_tensor& cache) {
        ggml_tensor* dst = leaf(as_rows(cache));
        expand(at(cache.data, ggml_set_rows(context.get(), dst, rows, leaf(*op.rows))));
    }

    // Rope, view, set_rows: the sequence that ggml fuses where the cache's type allows.
    void store_keys(const kvrope_op& op, ggml_tensor* k, const kvrope_tensor& cache) {
        ggml_tensor* rows =
            ggml_view_2d(context.get(), k, k->ne[0] * k->ne[1], k->ne[2], k->nb[2], 0);
        rows->buffer = k->buffer;
        scatter(op, rows, cache);
    }

    ggml_context_ptr context;
    ggml_cgraph* graph;
    float rope_base;
};
