#include "order.h"

#include <algorithm>

namespace kvrope::llama {
namespace {

bool overlap(const ggml_tensor* a, const ggml_tensor* b) {
    const auto start = [](const ggml_tensor* tensor) { return uintptr_t(tensor->data); };
    return start(a) < start(b) + ggml_nbytes(b) && start(b) < start(a) + ggml_nbytes(a);
}

template <typename Predicate>
bool reads_any(const ggml_tensor* node, Predicate matches) {
    return std::any_of(node->src, node->src + GGML_MAX_SRC,
                       [&](const ggml_tensor* source) { return source && matches(source); });
}

}  // namespace

std::vector<Input> inputs_of(ggml_cgraph* graph, const Layer& layer) {
    const std::vector<int> own = layer.nodes();
    const auto is_own = [&](const ggml_tensor* tensor) {
        return std::any_of(own.begin(), own.end(),
                           [&](int node) { return graph->nodes[node] == owner_of(tensor); });
    };
    std::vector<Input> inputs;
    for (const int node : own) {
        for (ggml_tensor* source : graph->nodes[node]->src) {
            if (source && !is_own(source)) inputs.push_back({source, node});
        }
    }
    return inputs;
}

const char* find_hazard(ggml_cgraph* graph, const Layer& layer) {
    const std::vector<int> own = layer.nodes();
    const std::vector<Input> inputs = inputs_of(graph, layer);
    std::vector<int> outputs = {layer.k_store, layer.v_store};
    if (layer.q) outputs.push_back(layer.q->nodes.front());

    for (int i = own.front(); i < layer.launch; i++) {
        const ggml_tensor* node = graph->nodes[i];
        if (!computes(node) || std::binary_search(own.begin(), own.end(), i)) continue;
        for (const auto& [tensor, reader] : inputs) {
            if (reader < i && overlap(node, tensor)) return "an input's memory is reused early";
        }
        for (const int output : outputs) {
            const auto touches = [&](const ggml_tensor* tensor) {
                return overlap(tensor, graph->nodes[output]);
            };
            if (output < i && (touches(node) || reads_any(node, touches))) {
                return "a result is needed early";
            }
        }
    }
    return nullptr;
}

// A view reads only its first source, but the allocator of every ggml counts all of them.
void keep_alive(ggml_cgraph* graph, ggml_tensor* tensor, int views) {
    // Weights and caches have their memory for good.
    if (owner_of(tensor)->buffer) return;
    for (int i = views; i >= 0 && i < graph->n_nodes && is_leaf_or_view(graph->nodes[i]); i--) {
        for (ggml_tensor*& source : graph->nodes[i]->src) {
            if (!source) source = tensor;
            if (source == tensor) return;
        }
    }
}

void postpone_rest_of_queries(ggml_cgraph* graph, const Layer& layer) {
    const int last = find_queries(graph, layer);
    if (layer.q || !layer.k.rope || last < 0) return;
    ggml_tensor** nodes = graph->nodes;
    int rope = last;
    while (rope >= layer.floor && !same_rotation(nodes[rope], layer.k.rope)) rope--;
    if (rope < layer.floor || last > std::min(layer.k_store, layer.v_store)) return;

    Span rest = {graph, rope + 1, last + 1};
    while (nodes[rest.end]->view_src == nodes[last]) rest.end++;

    // Two runs of nodes can change places if neither writes in place, and the second doesn't read
    // the first. The stores do write in place, so the first must not read a cache.
    const auto is_in_rest = [&](const ggml_tensor* tensor) { return rest.find(tensor) >= 0; };
    const auto is_cache = [&](const ggml_tensor* tensor) {
        return owner_of(tensor) == owner_of(nodes[layer.k_store]) ||
               owner_of(tensor) == owner_of(nodes[layer.v_store]);
    };
    for (int i = rest.first; i <= layer.last_store(); i++) {
        const bool is_store = i == layer.k_store || i == layer.v_store;
        if (!is_store && computes(nodes[i]) && nodes[i]->view_src) return;
        if (i < rest.end ? reads_any(nodes[i], is_cache) : reads_any(nodes[i], is_in_rest)) return;
    }
    std::rotate(nodes + rest.first, nodes + rest.end, nodes + layer.last_store() + 1);
}

}  // namespace kvrope::llama
