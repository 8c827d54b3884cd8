// Follows Q, K or V back from where it ends up, through the stages that kvrope has.

#pragma once

#include <optional>
#include <vector>

#include "nodes.h"

namespace kvrope::llama {

struct Shape {
    int64_t tokens;
    int64_t heads;
    int64_t head_size;
};

// The elements of `tensor`, in their order, as `[tokens, heads, head_size]`, if strides can say so.
std::optional<kvrope_tensor> as_heads(const ggml_tensor* tensor, Shape shape);

// What `input` goes through: norm, rotation, Hadamard and division, in that order, each optional.
struct Lane {
    Shape shape;
    // The SET_ROWS node that stores the lane, or else its last node.
    const ggml_tensor* result;
    const ggml_tensor* input;
    const ggml_tensor* norm = nullptr;
    const ggml_tensor* weight = nullptr;
    const ggml_tensor* rope = nullptr;
    uint32_t hadamard = 0;
    // The scale tensor of an fp8 cache.
    const ggml_tensor* divisor = nullptr;
    // The nodes that do all this, the last first. Nothing else reads any but the last.
    std::vector<int> nodes = {};
};

// The longest lane within `span` whose result only `store` reads.
Lane lane_into_store(Span span, const ggml_tensor* store, Shape shape, bool may_rotate);

// The longest lane within `span` whose last node is `end`. Its result is kept, for any reader.
Lane lane_ending_at(Span span, const ggml_tensor* end, Shape shape, bool may_rotate);

}  // namespace kvrope::llama
