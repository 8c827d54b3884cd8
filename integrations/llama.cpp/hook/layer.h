// Finds the layers of a llama.cpp graph that can each become one `AppendKv`.

#pragma once

#include <optional>
#include <vector>

#include "lane.h"

namespace kvrope::llama {

inline constexpr char UNKNOWN_SLOTS[] = "keys and values may go to different slots";

// All that a layer does between its projections and attention.
struct Write {
    Lane k, v;
    std::optional<Lane> q;
};

// A write, and its place in the graph.
struct Layer : Write {
    // The SET_ROWS nodes.
    int k_store, v_store;
    // The node before which the launch goes: the first after the stores that computes anything, or
    // else the graph's last.
    int launch;
    // No node of the layer comes before this one.
    int floor;

    int last_store() const { return std::max(k_store, v_store); }

    // The nodes that the launch replaces, in the graph's order.
    std::vector<int> nodes() const;
};

// A write to a cache of keys. Either it is part of a `layer`, or `reason` says why not.
struct Match {
    const ggml_tensor* cache;
    std::optional<Layer> layer;
    const char* reason;
};

// In the graph's order. It goes by the graph's structure alone, so memory need not be allocated.
std::vector<Match> find_layers(ggml_cgraph* graph);

// Whether two ROPE nodes, either of which may be null, turn their heads alike.
bool same_rotation(const ggml_tensor* a, const ggml_tensor* b);

// Whether a SET_ROWS scatters single elements, as into V's cache without flash attention.
inline bool is_transposed(const ggml_tensor* store) { return store->ne[0] == 1; }

// The nodes after a layer's stores, up to its launch, read its queries. This is the node that
// computed them, or -1.
int find_queries(ggml_cgraph* graph, const Layer& layer);

}  // namespace kvrope::llama
