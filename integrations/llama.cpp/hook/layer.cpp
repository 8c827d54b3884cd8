#include "layer.h"

#include <cstring>
#include <string>
#include <string_view>

namespace kvrope::llama {
namespace {

// llama.cpp names a layer's caches cache_{tag}k_l{layer} and cache_{tag}v_l{layer}.
struct CacheName {
    std::string_view tag;
    char letter;
    std::string_view layer;
};

std::optional<CacheName> cache_written_by(const ggml_tensor* node) {
    if (node->op != GGML_OP_SET_ROWS || !computes(node)) return {};
    const std::string_view name = owner_of(node)->name;
    const size_t suffix = name.rfind("_l");
    if (name.rfind("cache_", 0) != 0 || suffix == name.npos) return {};
    const char letter = name[suffix - 1];
    if (letter != 'k' && letter != 'v') return {};
    return CacheName{name.substr(0, suffix - 1), letter, name.substr(suffix)};
}

// One launch has one list of slots, where the graph has two tensors. Nothing in a graph says that
// they agree, but llama.cpp fills the inputs of these names so, and patch.py checks that it does.
// On a GPU they are copies, named {device}#{input}#{copy}. Some versions leave them to ggml to
// name.
bool is_input(const ggml_tensor* tensor, const std::string& input) {
    const std::string name = std::string("#") + tensor->name + "#";
    const auto has = [&](const std::string& part) { return name.find(part) != name.npos; };
    return !tensor->view_src && (has("#" + input + "#") || has("#leaf_"));
}

bool is_matrix(const ggml_tensor* tensor) { return tensor->ne[2] == 1 && tensor->ne[3] == 1; }

// K is stored through a view that merges its heads.
std::optional<Shape> shape_of_keys(const ggml_tensor* store) {
    const ggml_tensor* rows = store->src[0];
    if (!is_matrix(store) || rows->op != GGML_OP_VIEW) return {};
    const int64_t head_size = rows->src[0]->ne[0];
    const Shape shape = {rows->ne[1], rows->ne[0] / head_size, head_size};
    return as_heads(rows, shape) ? std::optional(shape) : std::nullopt;
}

std::optional<Shape> shape_of_values(const ggml_tensor* store, Shape keys) {
    const int64_t row = owner_of(store)->ne[0];
    const bool is_whole = is_matrix(store) && ggml_is_contiguous(store) &&
                          ggml_nelements(store) == ggml_nelements(owner_of(store)) &&
                          (is_transposed(store) || store->ne[0] == row);
    const Shape shape = {keys.tokens, keys.heads, row / keys.heads};
    const bool fits = is_whole && row % keys.heads == 0 && as_heads(store->src[0], shape);
    return fits ? std::optional(shape) : std::nullopt;
}

// Any lane with K's head size and rotation will do as Q. That it really is Q matters only to speed.
std::optional<Lane> lane_of_queries(ggml_cgraph* graph, const Layer& layer) {
    const int last = find_queries(graph, layer);
    if (last < 0) return {};
    const ggml_tensor* end = graph->nodes[last];
    const auto [tokens, heads, head_size] = layer.k.shape;
    const Shape shape = {tokens, ggml_nelements(end) / (tokens * head_size), head_size};
    if (!as_heads(end, shape)) return {};
    const Lane lane = lane_ending_at({graph, layer.floor, last + 1}, end, shape, layer.k.rope);
    if (lane.nodes.empty() || !same_rotation(lane.rope, layer.k.rope)) return {};
    return lane;
}

Match match(ggml_cgraph* graph, int floor, int k_store, int v_store) {
    const ggml_tensor *keys = graph->nodes[k_store], *values = graph->nodes[v_store];
    const auto left = [&](const char* reason) { return Match{owner_of(keys), {}, reason}; };
    if (is_graph_output(keys) || is_graph_output(values)) return left("a store is a graph output");
    if (!is_understood(keys) || !is_understood(values)) return left(NOT_UNDERSTOOD);
    if (!is_input(keys->src[1], "attn_inp_k_idxs") ||
        !is_input(values->src[1], "attn_inp_v_idxs")) {
        return left(UNKNOWN_SLOTS);
    }
    const auto k_shape = shape_of_keys(keys);
    const auto v_shape = k_shape ? shape_of_values(values, *k_shape) : std::nullopt;
    if (!v_shape) return left("the stores are not of whole heads");

    const int launch = next_to_compute(graph, std::max(k_store, v_store));
    const Write write = {lane_into_store({graph, floor, k_store}, keys, *k_shape, true),
                         lane_into_store({graph, floor, v_store}, values, *v_shape, false)};
    Layer layer = {write, k_store, v_store, launch, floor};
    layer.q = lane_of_queries(graph, layer);
    return {owner_of(keys), std::move(layer), nullptr};
}

}  // namespace

std::vector<int> Layer::nodes() const {
    std::vector<int> all = {k_store, v_store};
    for (const Lane* lane : {&k, &v, q ? &*q : nullptr}) {
        if (lane) all.insert(all.end(), lane->nodes.begin(), lane->nodes.end());
    }
    std::sort(all.begin(), all.end());
    return all;
}

bool same_rotation(const ggml_tensor* a, const ggml_tensor* b) {
    if (!a || !b) return a == b;
    return a->op == b->op && a->src[1] == b->src[1] && a->src[2] == b->src[2] &&
           std::memcmp(a->op_params, b->op_params, sizeof a->op_params) == 0;
}

int find_queries(ggml_cgraph* graph, const Layer& layer) {
    const Span earlier = {graph, layer.floor, layer.last_store()};
    for (int i = layer.last_store() + 1; i <= layer.launch; i++) {
        const ggml_tensor* source = graph->nodes[i]->src[0];
        const int found = source ? earlier.find(owner_of(source)) : -1;
        if (found >= 0) return found;
    }
    return -1;
}

std::vector<Match> find_layers(ggml_cgraph* graph) {
    std::vector<std::pair<int, CacheName>> stores;
    for (int i = 0; i < graph->n_nodes; i++) {
        if (const auto name = cache_written_by(graph->nodes[i])) stores.emplace_back(i, *name);
    }

    std::vector<Match> matches;
    // Layers don't interleave, so each can be checked as if all other nodes stayed in place.
    int floor = 0;
    for (size_t i = 0; i < stores.size(); i++) {
        const auto& [node, name] = stores[i];
        const auto& [next_node, next] = stores[std::min(i + 1, stores.size() - 1)];
        if (name.tag == next.tag && name.layer == next.layer && name.letter != next.letter) {
            matches.push_back(name.letter == 'k' ? match(graph, floor, node, next_node)
                                                 : match(graph, floor, next_node, node));
            if (matches.back().layer) floor = matches.back().layer->launch;
            i++;
        } else if (name.letter == 'k') {
            matches.push_back({owner_of(graph->nodes[node]), {}, "no values go with the keys"});
        }
    }
    return matches;
}

}  // namespace kvrope::llama
