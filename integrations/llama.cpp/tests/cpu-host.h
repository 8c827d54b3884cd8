// Hooks ggml's CPU back end as patch.py hooks the CUDA one, with kvrope's CPU device behind it.

#pragma once

#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "kvrope-llama.h"

// Ways to make a graph that llama.cpp has built, or ggml itself, awkward.
struct Trouble {
    // Gets each node before the graph is arranged and allocated.
    void (*tamper)(ggml_cgraph*, ggml_tensor*) = nullptr;
    // Changes each node for as long as ggml computes it, so that its operation means something
    // else.
    void (*redefine)(ggml_tensor*) = nullptr;
    bool skips_arranging = false;
    bool has_side_streams = false;
    bool doubts_slots = false;
    bool lacks_quantised_attention = false;
};

namespace cpu_host {

inline Trouble trouble;
inline ggml_backend_device_i stock_device;
inline ggml_status (*stock_compute)(ggml_backend_t, ggml_cgraph*);

inline kvrope::llama::Target target_of(ggml_backend_dev_t device) {
    return {device, KVROPE_BACKEND_CPU, 0, !trouble.doubts_slots};
}

// Some versions of ggml pass more arguments.
template <typename... Unused>
void optimize(ggml_backend_t, ggml_cgraph* graph, Unused...) {
    for (int i = 0; trouble.tamper && i < graph->n_nodes; i++)
        trouble.tamper(graph, graph->nodes[i]);
    if (trouble.skips_arranging) return;
    const kvrope::llama::Arranger arranger(graph, [] { return trouble.has_side_streams; });
}

inline void compute_part(ggml_backend_t backend, ggml_cgraph part) {
    std::vector<ggml_tensor> originals;
    for (int i = 0; trouble.redefine && i < part.n_nodes; i++) {
        originals.push_back(*part.nodes[i]);
        trouble.redefine(part.nodes[i]);
    }
    GGML_ASSERT(stock_compute(backend, &part) == GGML_STATUS_SUCCESS);
    for (size_t i = 0; i < originals.size(); i++) *part.nodes[i] = originals[i];
}

inline ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
    kvrope::llama::Pass pass(graph, target_of(backend->device), trouble.has_side_streams);
    for (int first = 0; first < graph->n_nodes;) {
        pass.before(first, KVROPE_OWN_STREAM);
        ggml_cgraph part = *graph;
        part.nodes += first;
        part.n_nodes = pass.next() - first;
        compute_part(backend, part);
        first += part.n_nodes;
    }
    return GGML_STATUS_SUCCESS;
}

inline bool supports(ggml_backend_dev_t device, const ggml_tensor* node) {
    const bool is_lacking = trouble.lacks_quantised_attention &&
                            node->op == GGML_OP_FLASH_ATTN_EXT &&
                            ggml_is_quantized(node->src[1]->type);
    return is_lacking ? kvrope::llama::stands_in(node, target_of(device))
                      : stock_device.supports_op(device, node);
}

inline void install() {
    auto& device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)->iface;
    stock_device = device;
    device.supports_op = supports;
    device.init_backend = [](ggml_backend_dev_t device, const char* parameters) {
        ggml_backend_t backend = stock_device.init_backend(device, parameters);
        stock_compute = backend->iface.graph_compute;
        backend->iface.graph_compute = compute;
        backend->iface.graph_optimize = optimize;
        return backend;
    };
}

}  // namespace cpu_host
