// Small questions about a graph's nodes.

#pragma once

#include "ggml-impl.h"
#include "ggml-kvrope.h"

namespace kvrope::llama {

inline constexpr char NOT_UNDERSTOOD[] = "a node has a parameter or source that kvrope lacks";

// Whether a back end does any work for `node`.
inline bool computes(const ggml_tensor* node) {
    return !is_leaf_or_view(node) && !ggml_is_empty(node) &&
           (node->flags & GGML_TENSOR_FLAG_COMPUTE);
}

// The first node after `index` that computes anything, or else the graph's last.
inline int next_to_compute(const ggml_cgraph* graph, int index) {
    while (index + 1 < graph->n_nodes && !computes(graph->nodes[++index])) {
    }
    return index;
}

// The tensor that owns the memory of `tensor`.
inline const ggml_tensor* owner_of(const ggml_tensor* tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

inline bool is_graph_output(const ggml_tensor* tensor) {
    return tensor->flags & GGML_TENSOR_FLAG_OUTPUT;
}

// The nodes of a graph from `first` up to, but not including, `end`.
struct Span {
    ggml_cgraph* graph;
    int first;
    int end;

    // -1 if `node` is not among them.
    int find(const ggml_tensor* node) const {
        for (int i = end - 1; i >= first; i--) {
            if (graph->nodes[i] == node) return i;
        }
        return -1;
    }
};

}  // namespace kvrope::llama
