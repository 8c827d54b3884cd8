#include "lane.h"

namespace kvrope::llama {
namespace {

constexpr int64_t LONGEST_HADAMARD = 1024;

bool has_shape(const ggml_tensor* tensor, int64_t ne0, int64_t ne1, int64_t ne2) {
    const int64_t* ne = tensor->ne;
    return ne[0] == ne0 && ne[1] == ne1 && ne[2] == ne2 && ne[3] == 1;
}

// Whether a VIEW has all the elements of its source, in their order.
bool only_regroups(const ggml_tensor* view, Shape shape) {
    const auto own = as_heads(view, shape), source = as_heads(view->src[0], shape);
    return own && source && view->view_offs == view->src[0]->view_offs &&
           std::equal(own->strides, own->strides + own->rank, source->strides);
}

// Each step moves `lane.input` to the source of the node that it was, or says that it can't.
class Walk {
  public:
    Walk(Span span, Lane lane) : span(span), lane(lane) {}

    Lane run(bool may_rotate, bool may_divide) {
        regroupings();
        if (may_divide && division()) regroupings();
        if (hadamard()) regroupings();
        if (may_rotate && rope()) regroupings();
        if (weighted_norm() || norm()) regroupings();
        return lane;
    }

  private:
    void regroupings() {
        while (true) {
            const ggml_tensor* node = lane.input;
            const bool keeps_order = node->op == GGML_OP_RESHAPE || node->op == GGML_OP_CONT ||
                                     (node->op == GGML_OP_VIEW && only_regroups(node, lane.shape));
            if (!keeps_order || !step_to(node->src[0])) return;
        }
    }

    bool division() {
        const ggml_tensor* node = lane.input;
        const bool fits = node->op == GGML_OP_DIV && node->type == GGML_TYPE_F32 &&
                          node->src[1]->type == GGML_TYPE_F32 && ggml_is_scalar(node->src[1]);
        if (!fits || !step_to(node->src[0])) return false;
        lane.divisor = node->src[1];
        return true;
    }

    bool hadamard() {
        const ggml_tensor* node = lane.input;
        const int64_t n = node->ne[0];
        const bool fits = node->op == GGML_OP_MUL_MAT &&
                          ggml_get_op_params_i32(node, 1) == GGML_HINT_SRC0_IS_HADAMARD &&
                          ggml_are_same_shape(node, node->src[1]) && n >= 2 && (n & (n - 1)) == 0 &&
                          n <= LONGEST_HADAMARD && lane.shape.head_size % n == 0;
        if (!fits || !step_to(node->src[1])) return false;
        lane.hadamard = n;
        return true;
    }

    bool rope() {
        const ggml_tensor* node = lane.input;
        const auto [tokens, heads, head_size] = lane.shape;
        const bool fits = node->op == GGML_OP_ROPE && has_shape(node, head_size, heads, tokens);
        if (!fits || !step_to(node->src[0])) return false;
        lane.rope = node;
        return true;
    }

    bool weighted_norm() {
        const ggml_tensor* node = lane.input;
        if (node->op != GGML_OP_MUL || !has_shape(node->src[1], lane.shape.head_size, 1, 1)) {
            return false;
        }
        const Lane before = lane;
        if (!step_to(node->src[0]) || !norm()) {
            lane = before;
            return false;
        }
        lane.weight = node->src[1];
        return true;
    }

    bool norm() {
        const ggml_tensor* node = lane.input;
        const bool fits = node->op == GGML_OP_RMS_NORM && node->ne[0] == lane.shape.head_size;
        if (!fits || !step_to(node->src[0])) return false;
        lane.norm = node;
        return true;
    }

    // The node that is stepped over will never be written, so nobody else may look at it. The use
    // count is that of the whole model's graph, so it includes readers on other devices.
    bool step_to(const ggml_tensor* source) {
        const ggml_tensor* node = lane.input;
        const int index = span.find(node);
        if (index < 0 || is_graph_output(node) || !as_heads(source, lane.shape)) return false;
        if (node != lane.result && ggml_node_get_use_count(span.graph, index) != 1) return false;
        if (!is_leaf_or_view(node)) {
            // A node that works in place also changes its source, which others may read.
            if (!computes(node) || node->view_src || !is_understood(node)) return false;
            lane.nodes.push_back(index);
        }
        lane.input = source;
        return true;
    }

    const Span span;
    Lane lane;
};

}  // namespace

std::optional<kvrope_tensor> as_heads(const ggml_tensor* tensor, Shape shape) {
    const auto [tokens, heads, head_size] = shape;
    const size_t* nb = tensor->nb;
    if (ggml_blck_size(tensor->type) != 1) return {};
    size_t head = head_size * nb[0], token = heads * head;
    if (has_shape(tensor, head_size, heads, tokens)) {
        // An axis of one has any stride, so it keeps the dense one, and equal views compare equal.
        if (heads > 1) head = nb[1];
        if (tokens > 1) token = nb[2];
    } else if (has_shape(tensor, head_size * heads, tokens, 1)) {
        if (tokens > 1) token = nb[1];
    } else if (!ggml_is_contiguous(tensor) || nb[0] != ggml_type_size(tensor->type) ||
               ggml_nelements(tensor) != tokens * heads * head_size) {
        return {};
    }
    return view_of(tensor, {{tokens, token}, {heads, head}, {head_size, nb[0]}});
}

Lane lane_into_store(Span span, const ggml_tensor* store, Shape shape, bool may_rotate) {
    const bool takes_scale = dtype_of(store->type) == KVROPE_F8E4M3;
    return Walk(span, {shape, store, store->src[0]}).run(may_rotate, takes_scale);
}

Lane lane_ending_at(Span span, const ggml_tensor* end, Shape shape, bool may_rotate) {
    return Walk(span, {shape, end, end}).run(may_rotate, false);
}

}  // namespace kvrope::llama
