// ggml's types, tensors and parameters, in the terms of kvrope's C interface.

#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <initializer_list>
#include <map>
#include <memory>
#include <string_view>
#include <tuple>
#include <vector>

#include "ggml.h"
#include "kvrope.h"

namespace kvrope {

struct Free {
    void operator()(kvrope_device* device) const { kvrope_device_free(device); }
    void operator()(kvrope_buffer* buffer) const { kvrope_buffer_free(buffer); }
    void operator()(kvrope_table* table) const { kvrope_table_free(table); }
    void operator()(kvrope_prepared* prepared) const { kvrope_prepared_free(prepared); }
    void operator()(kvrope_bound* bound) const { kvrope_bound_free(bound); }
};

template <typename Handle>
using Owned = std::unique_ptr<Handle, Free>;

// One of kvrope's structs, with its size set and all else zero.
template <typename Struct>
Struct blank() {
    Struct value{};
    value.size = sizeof value;
    return value;
}

// 0, which every operation refuses, if kvrope has no codec for `type`. It goes by name, since not
// every ggml has all of these.
inline kvrope_dtype dtype_of(ggml_type type) {
    static constexpr std::pair<std::string_view, kvrope_dtype> known[] = {
        {"f32", KVROPE_F32},        {"f16", KVROPE_F16},   {"bf16", KVROPE_BF16},
        {"f8_e4m3", KVROPE_F8E4M3}, {"q8_0", KVROPE_Q8_0}, {"q4_0", KVROPE_Q4_0},
        {"q4_1", KVROPE_Q4_1},      {"q5_0", KVROPE_Q5_0}, {"q5_1", KVROPE_Q5_1},
        {"iq4_nl", KVROPE_IQ4_NL},  {"i32", KVROPE_I32},   {"i64", KVROPE_I64},
    };
    const std::string_view name = ggml_type_name(type);
    for (const auto& [theirs, ours] : known) {
        if (theirs == name) return ours;
    }
    return 0;
}

// Whether a node computes nothing.
inline bool is_leaf_or_view(const ggml_tensor* node) {
    return node->op == GGML_OP_NONE || node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE ||
           node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

struct Axis {
    int64_t size;
    size_t stride;
};

// The memory of `tensor` under other axes, outermost first. Before ggml has allocated the tensor,
// this is a placeholder.
inline kvrope_tensor view_of(const ggml_tensor* tensor, std::initializer_list<Axis> axes) {
    auto view = blank<kvrope_tensor>();
    view.dtype = dtype_of(tensor->type);
    view.data = tensor->data;
    for (const Axis& axis : axes) {
        view.shape[view.rank] = axis.size;
        view.strides[view.rank++] = axis.stride;
    }
    return view;
}

// All four axes of `tensor`.
inline kvrope_tensor view_of(const ggml_tensor* tensor) {
    const auto axis = [&](int i) { return Axis{tensor->ne[i], tensor->nb[i]}; };
    return view_of(tensor, {axis(3), axis(2), axis(1), axis(0)});
}

// A matrix whose rows each hold heads of `head_size` elements, as `[rows, heads, head_size]`.
inline kvrope_tensor heads_of(const ggml_tensor* matrix, int64_t head_size) {
    const size_t head_stride = head_size / ggml_blck_size(matrix->type) * matrix->nb[0];
    return view_of(matrix, {{matrix->ne[1], matrix->nb[1]},
                            {matrix->ne[0] / head_size, head_stride},
                            {head_size, matrix->nb[0]}});
}

// The positions of a ROPE or ROPE_BACK node: `[T]`, or `[4, T]` in the modes with sections.
inline kvrope_tensor positions_of(const ggml_tensor* rope) {
    const ggml_tensor* positions = rope->src[1];
    const Axis tokens = {rope->ne[2], positions->nb[0]};
    if (rope->op_params[2] & GGML_ROPE_TYPE_MROPE) {
        return view_of(positions, {{GGML_MROPE_SECTIONS, tokens.size * tokens.stride}, tokens});
    }
    return view_of(positions, {tokens});
}

inline float float_parameter(const ggml_tensor* node, int index) {
    float value;
    std::memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

// The norm of an RMS_NORM node, with no weight yet.
inline kvrope_stages norm_of(const ggml_tensor* norm) {
    auto stages = blank<kvrope_stages>();
    stages.norm = 1;
    stages.eps = float_parameter(norm, 0);
    return stages;
}

inline kvrope_rope_mode rope_mode_of(int mode) {
    return mode == GGML_ROPE_TYPE_NORMAL   ? KVROPE_ROPE_NORMAL
           : mode == GGML_ROPE_TYPE_NEOX   ? KVROPE_ROPE_NEOX
           : mode == GGML_ROPE_TYPE_MROPE  ? KVROPE_ROPE_MROPE
           : mode == GGML_ROPE_TYPE_IMROPE ? KVROPE_ROPE_IMROPE
           : mode == GGML_ROPE_TYPE_VISION ? KVROPE_ROPE_VISION
                                           : 0;
}

// The parameters of a ROPE or ROPE_BACK node, all but its `freq_factors`.
inline kvrope_rope rope_of(const ggml_tensor* node) {
    const int32_t* words = node->op_params;
    auto rope = kvrope_rope_defaults(rope_mode_of(words[2]), words[1], float_parameter(node, 5));
    rope.inverse = node->op == GGML_OP_ROPE_BACK;
    rope.truncate = words[3] == 0;
    rope.orig_ctx = words[4];
    rope.freq_scale = float_parameter(node, 6);
    rope.ext_factor = float_parameter(node, 7);
    rope.attn_factor = float_parameter(node, 8);
    rope.beta_fast = float_parameter(node, 9);
    rope.beta_slow = float_parameter(node, 10);
    std::copy_n(words + 11, GGML_MROPE_SECTIONS, rope.sections);
    rope.offset = words[15];
    return rope;
}

// The sources and parameters of a FLASH_ATTN_EXT node.
namespace flash {
enum Source { Q, K, V, MASK, SINKS, ROWS, SOURCES };
enum Parameter { SCALE, ALIBI, SOFT_CAP, PRECISION, MOST_ENTRIES_SEEN, PARAMETERS };
}  // namespace flash

// Whether kvrope has a counterpart for all that `node` is given. A later ggml may use more of a
// node's parameters and sources, and leaves them zero where they change nothing.
inline bool is_understood(const ggml_tensor* node) {
    const auto has_only = [&](int parameters, int sources) {
        const auto is_unused = [](auto value) { return !value; };
        return std::all_of(node->op_params + parameters, std::end(node->op_params), is_unused) &&
               std::all_of(node->src + sources, std::end(node->src), is_unused);
    };
    switch (node->op) {
        case GGML_OP_CONT:
            return has_only(0, 1);
        case GGML_OP_MUL:
        case GGML_OP_DIV:
            return has_only(0, 2);
        case GGML_OP_SET_ROWS:
            return has_only(0, 3);
        case GGML_OP_RMS_NORM:
            return has_only(1, 1);
        case GGML_OP_MUL_MAT:
            return has_only(2, 2);
        case GGML_OP_ROPE:
            return has_only(16, 3) && node->op_params[0] == 0;
        case GGML_OP_FLASH_ATTN_EXT:
            // To kvrope, a scale of 0 means the default.
            return has_only(flash::PARAMETERS, flash::SOURCES) &&
                   float_parameter(node, flash::ALIBI) == 0 &&
                   float_parameter(node, flash::SCALE) != 0;
        default:
            return false;
    }
}

// A FLASH_ATTN_EXT node that is understood, with its result in the memory of `result`.
// `keep(tensor, view)` gives a lasting pointer to a view of that tensor.
template <typename Keep>
kvrope_op attention_of(const ggml_tensor* node, const ggml_tensor* result, Keep keep) {
    const auto source = [&](flash::Source index, auto... order) -> const kvrope_tensor* {
        const ggml_tensor* tensor = node->src[index];
        if (!tensor) return nullptr;
        return keep(tensor, view_of(tensor, {Axis{tensor->ne[order], tensor->nb[order]}...}));
    };
    auto op = blank<kvrope_op>();
    op.kind = KVROPE_OP_ATTEND;
    op.q = source(flash::Q, 3, 1, 2, 0);
    op.k_cache = source(flash::K, 3, 1, 2, 0);
    op.v_cache = source(flash::V, 3, 1, 2, 0);
    op.mask = source(flash::MASK, 3, 1, 2, 0);
    op.sinks = source(flash::SINKS, 0);
    op.rows = source(flash::ROWS, 1, 0);
    kvrope_tensor out = view_of(node);
    out.data = result->data;
    op.out = keep(result, out);
    op.scale = float_parameter(node, flash::SCALE);
    op.soft_cap = float_parameter(node, flash::SOFT_CAP);
    return op;
}

// One device's tables, each made once. The caller does any locking.
class Tables {
  public:
    explicit Tables(const kvrope_device* device) : device_(device) {}

    // The table of a ROPE or ROPE_BACK node. `factors` holds the values of its `src[2]`, or
    // nothing. Null if kvrope refuses the parameters, and then `kvrope_last_error` says why.
    const kvrope_table* of(const ggml_tensor* node, const std::vector<float>& factors = {}) {
        Key key = {node->op, {}, {factors.begin(), factors.end()}};
        auto& [op, words, wide] = key;
        std::copy_n(node->op_params, words.size(), words.begin());
        if (const auto found = tables_.find(key); found != tables_.end()) {
            return found->second.get();
        }
        kvrope_rope rope = rope_of(node);
        rope.freq_factors = wide.empty() ? nullptr : wide.data();
        rope.freq_factor_count = wide.size();
        kvrope_table* table = nullptr;
        if (kvrope_table_create(device_, &rope, &table) != KVROPE_OK) return nullptr;
        tables_.emplace(std::move(key), table);
        return table;
    }

  private:
    using Key = std::tuple<ggml_op, std::array<int32_t, 16>, std::vector<double>>;

    const kvrope_device* device_;
    std::map<Key, Owned<kvrope_table>> tables_;
};

}  // namespace kvrope
