#include "call.h"

namespace kvrope::llama {
namespace {

// Without flash attention, each sequence's part of V's cache is `[heads, head_size, slots]`. That
// is a paged cache with a page for each sequence.
kvrope_tensor cache_of(const ggml_tensor* store, Shape shape) {
    if (!is_transposed(store)) return heads_of(store, shape.head_size);
    const ggml_tensor* cache = owner_of(store);
    const size_t slot = cache->nb[0], element = cache->ne[1] * slot;
    return view_of(cache, {{cache->ne[2], cache->nb[2]},
                           {cache->ne[1], slot},
                           {shape.heads, shape.head_size * element},
                           {shape.head_size, element}});
}

kvrope_tensor vector_of(const ggml_tensor* tensor) {
    return view_of(tensor, {{tensor->ne[0], tensor->nb[0]}});
}

}  // namespace

Call::Call(const Write& write, const kvrope_table* table) {
    op.kind = KVROPE_OP_APPEND_KV;
    op.rows = keep(vector_of(write.k.result->src[1]));
    op.k_cache = keep_cache(write.k);
    op.v_cache = keep_cache(write.v);
    add(write.k, op.k, op.k_stages);
    add(write.v, op.v, op.v_stages);
    if (write.q) {
        add(*write.q, op.q, op.q_stages);
        op.q_out = keep(*as_heads(write.q->result, write.q->shape));
    }
    if (write.k.rope) {
        op.rope = table;
        op.positions = keep(positions_of(write.k.rope));
        add_parameters(write.k.rope);
    }
    kind.insert(kind.end(), {op.v_cache->rank, bool(write.q), op.kind});
}

Call::Call(const Attention& attention) {
    op =
        attention_of(attention.node, attention.result, [&](auto, auto view) { return keep(view); });
    // Q has had the transform that K was written with, so only V's is undone.
    stages_.push_back(blank<kvrope_stages>());
    stages_.back().hadamard = attention.hadamard();
    op.v_stages = &stages_.back();
    add_parameters(attention.node);
    for (const kvrope_tensor* heads : {op.q, op.v_cache}) {
        kind.insert(kind.end(), heads->shape + 2, heads->shape + 4);
    }
    kind.insert(kind.end(), {op.mask ? int64_t(op.mask->shape[2]) : 0, bool(op.sinks),
                             bool(op.rows), attention.hadamard(), op.kind});
}

const kvrope_tensor* Call::keep(const kvrope_tensor& tensor) {
    kind.push_back(tensor.dtype);
    return &tensors_.emplace_back(tensor);
}

const kvrope_tensor* Call::keep_cache(const Lane& lane) {
    kvrope_tensor cache = cache_of(lane.result, lane.shape);
    if (lane.divisor) {
        cache.static_scales = keep(vector_of(lane.divisor));
        cache.divide = 1;
    }
    kind.push_back(cache.divide);
    return keep(cache);
}

void Call::add(const Lane& lane, const kvrope_tensor*& input, const kvrope_stages*& stages) {
    input = keep(*as_heads(lane.input, lane.shape));
    auto& own = stages_.emplace_back(lane.norm ? norm_of(lane.norm) : blank<kvrope_stages>());
    own.hadamard = lane.hadamard;
    if (lane.weight) own.norm_weight = keep(vector_of(lane.weight));
    stages = &own;
    kind.insert(kind.end(), {lane.shape.heads, lane.shape.head_size, own.norm, own.hadamard,
                             bool(lane.weight)});
}

void Call::add_parameters(const ggml_tensor* node) {
    kind.insert(kind.end(), std::begin(node->op_params), std::end(node->op_params));
}

}  // namespace kvrope::llama
