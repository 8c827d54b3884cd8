#include "call.h"

#include "buffer.h"

namespace kvrope::backend {
namespace {

// A type with no codec still moves, as rows of the largest opaque element that divides its block.
// Where the blocks of a row aren't adjacent, one element must be the whole block.
kvrope_tensor opaque_view_of(const ggml_tensor* tensor) {
    const size_t block = ggml_type_size(tensor->type);
    const size_t element = block % 8 == 0 ? 8 : block % 2 == 0 ? 2 : 1;
    kvrope_tensor view = view_of(tensor);
    view.shape[3] = ggml_row_size(tensor->type, tensor->ne[0]) / element;
    if (element != block) view.strides[3] = element;
    if (element == block || ggml_is_contiguous_rows(tensor)) {
        view.dtype = element == 8 ? KVROPE_I64 : element == 2 ? KVROPE_U16 : KVROPE_U8;
    }
    return view;
}

const ggml_tensor* find(const Chain& chain, ggml_op op) {
    const auto found =
        std::find_if(chain.begin(), chain.end(), [&](auto n) { return n->op == op; });
    return found == chain.end() ? nullptr : *found;
}

// Whether `view` shows the first batch of the tensor that it views, with a token in each row.
bool joins_heads(const ggml_tensor* view) {
    const ggml_tensor* heads = view->src[0];
    return view->view_offs == 0 && ggml_is_contiguous(view) && ggml_is_matrix(view) &&
           view->ne[0] == heads->ne[0] * heads->ne[1] && view->ne[1] == heads->ne[2];
}

}  // namespace

Call::Call(Device& device, const Chain& chain, Factors* factors)
    : device_(device), factors_(factors) {
    const ggml_op op = chain.front()->op;
    if (op == GGML_OP_RMS_NORM || op == GGML_OP_ROPE || op == GGML_OP_ROPE_BACK) {
        heads(chain);
    } else if (op == GGML_OP_CPY || op == GGML_OP_DUP || op == GGML_OP_CONT) {
        copy(chain.front());
    } else if (op == GGML_OP_SET) {
        set(chain.front());
    } else if (op == GGML_OP_SET_ROWS) {
        set_rows(chain.front());
    } else if (op == GGML_OP_FLASH_ATTN_EXT && is_understood(chain.front())) {
        op_ = attention_of(chain.front(), chain.front(),
                           [&](auto tensor, auto view) { return keep(tensor, view); });
    }
}

bool Call::is_accepted() const { return kvrope_check(device_.handle(), &op_) == KVROPE_OK; }

kvrope_status Call::run() const { return kvrope_run(device_.handle(), &op_, KVROPE_OWN_STREAM); }

kvrope_tensor* Call::keep(const ggml_tensor* tensor, const kvrope_tensor& view) {
    kvrope_tensor& kept = views_.emplace_back(view);
    kept.data = nullptr;
    if (factors_) locate(kept, tensor);
    return &kept;
}

void Call::copy(const ggml_tensor* node) {
    const ggml_tensor* src = node->src[0];
    const bool is_opaque = src->type == node->type && dtype_of(node->type) == 0;
    op_.kind = KVROPE_OP_CPY;
    op_.src = keep(src, is_opaque ? opaque_view_of(src) : view_of(src));
    op_.dst = keep(node, is_opaque ? opaque_view_of(node) : view_of(node));
}

void Call::set(const ggml_tensor* node) {
    const int32_t* words = node->op_params;
    const int64_t strides[] = {words[2], words[1], words[0], int64_t(ggml_element_size(node))};
    op_.kind = KVROPE_OP_SET;
    op_.base = keep(node->src[0]);
    op_.src = keep(node->src[1]);
    op_.dst = keep(node);
    op_.region_offset = words[3];
    std::copy(std::begin(strides), std::end(strides), op_.region_strides);
}

void Call::set_rows(const ggml_tensor* node) {
    op_.kind = KVROPE_OP_SET_ROWS;
    op_.src = keep(node->src[0]);
    op_.rows = keep(node->src[1]);
    op_.dst = keep(node);
}

void Call::rotate(const ggml_tensor* rope) {
    std::vector<float> none;
    const ggml_tensor* tensor = factors_ ? rope->src[2] : nullptr;
    // A node's memory can be written again within a graph, so only a leaf's values are remembered.
    std::vector<float>& values = tensor && tensor->op == GGML_OP_NONE ? (*factors_)[tensor] : none;
    if (tensor && values.empty()) {
        values.resize(tensor->ne[0]);
        ggml_backend_tensor_get(tensor, values.data(), 0, values.size() * sizeof(float));
    }
    op_.rope = device_.table(rope, values);
    op_.positions = keep(rope->src[1], positions_of(rope));
}

void Call::heads(const Chain& chain) {
    const ggml_tensor* last = chain.back();
    const bool stores = last->op == GGML_OP_SET_ROWS;
    if (is_leaf_or_view(last) || (stores && !joins_heads(last->src[0]))) return;

    if (const ggml_tensor* norm = find(chain, GGML_OP_RMS_NORM)) stages_ = norm_of(norm);
    if (const ggml_tensor* mul = find(chain, GGML_OP_MUL)) stages_.norm_weight = keep(mul->src[1]);
    const ggml_tensor* rope = find(chain, GGML_OP_ROPE);
    if (!rope) rope = find(chain, GGML_OP_ROPE_BACK);

    kvrope_tensor* src = keep(chain.front()->src[0]);
    const kvrope_tensor* dst = stores ? keep(last, heads_of(last, src->shape[3])) : keep(last);
    if (stores) {
        src->shape[0] = 1;
        op_.rows = keep(last->src[1]);
    }
    if (rope) {
        rotate(rope);
        op_.kind = stores ? KVROPE_OP_ROPE_SET_ROWS : KVROPE_OP_ROPE;
        op_.src = src;
        op_.dst = dst;
        op_.stages = &stages_;
        return;
    }

    // Only a layer's write has a norm without a rotation.
    op_.kind = KVROPE_OP_APPEND_KV;
    op_.k = src;
    op_.k_stages = &stages_;
    if (stores) {
        op_.k_cache = dst;
        return;
    }
    // To store nothing, it gets a cache with no slots, and padding for every token's row.
    kvrope_tensor& cache = views_.emplace_back(*dst);
    cache.shape[0] = 0;
    kvrope_tensor& rows = views_.emplace_back(blank<kvrope_tensor>());
    rows.dtype = KVROPE_I32;
    rows.rank = 2;
    std::copy_n(src->shape, 2, rows.shape);
    rows.buffer = device_.padding();
    op_.k_out = dst;
    op_.k_cache = &cache;
    op_.rows = &rows;
}

}  // namespace kvrope::backend
