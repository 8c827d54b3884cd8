#include <cstdlib>
#include <string_view>

#include "device.h"
#include "kvrope-llama.h"
#include "order.h"
#include "report.h"

namespace kvrope::llama {
namespace {

// Read for each graph, so that one process can compare contexts with and without kvrope.
bool is_switched_off() {
    const char* setting = std::getenv("GGML_KVROPE");
    return setting && std::string_view(setting) == "0";
}

bool is_idle() { return is_switched_off() || StockOnly::is_wanted(); }

bool is_attention(const ggml_tensor* node) {
    return node->op == GGML_OP_FLASH_ATTN_EXT && computes(node);
}

bool ggml_has(const ggml_tensor* node, Target target) {
    const StockOnly stock;
    return ggml_backend_dev_supports_op(target.ggml, node);
}

// Takes Q out of `layer` if only that stands in the way.
Binding bind_if_safe(ggml_cgraph* graph, Layer& layer, Target target, Factors& factors) {
    const char* hazard = find_hazard(graph, layer);
    Binding binding = hazard ? Binding{nullptr, hazard} : Device::at(target).bind(layer, factors);
    if (binding.launch || !layer.q) return binding;
    layer.q.reset();
    return bind_if_safe(graph, layer, target, factors);
}

// Leaves the transform out of `attention` if only that stands in the way.
Binding bind_if_faster(Attention& attention, Target target) {
    const ggml_tensor* node = attention.node;
    if (!is_understood(node)) return {nullptr, NOT_UNDERSTOOD};
    if (!is_faster_in_kvrope(node) && ggml_has(node, target)) return {nullptr, report::SLOWER};
    Binding binding = Device::at(target).bind(attention);
    if (binding.launch || !attention.hadamard()) return binding;
    attention.result = node;
    return Device::at(target).bind(attention);
}

}  // namespace

Arranger::~Arranger() {
    if (is_idle() || has_side_streams_()) return;
    for (const Match& match : find_layers(graph_)) {
        if (match.layer) postpone_rest_of_queries(graph_, *match.layer);
    }
    for (const Match& match : find_layers(graph_)) {
        if (!match.layer) continue;
        for (const Input& input : inputs_of(graph_, *match.layer)) {
            keep_alive(graph_, input.tensor, match.layer->last_store() - 1);
        }
    }
    // Prompts too, since ggml plans memory anew for a graph whose nodes have other sources.
    for (int i = 0; i < graph_->n_nodes; i++) {
        const int hadamard = is_attention(graph_->nodes[i]) ? find_hadamard_after(graph_, i) : -1;
        for (ggml_tensor* source : graph_->nodes[i]->src) {
            if (source && hadamard >= 0) keep_alive(graph_, source, hadamard + 1);
        }
    }
}

bool stands_in(const ggml_tensor* node, Target target) {
    if (is_idle() || node->op != GGML_OP_FLASH_ATTN_EXT) return false;
    if (has_f16_caches(node) || !is_understood(node) || ggml_has(node, target)) return false;
    const std::string refusal = Device::at(target).refusal({node});
    if (!refusal.empty()) report::cannot_stand_in(refusal);
    return refusal.empty();
}

struct Pass::State {
    void take_writes();
    void take_attention();
    void take(int launch, Binding& binding, const std::vector<int>& nodes);

    ggml_cgraph* graph;
    Target target;
    // ggml's allocator knows nothing of those, so every node must then keep its place and its time.
    bool has_side_streams;
    std::vector<ggml_tensor*> taken;
    // By the node that they come before. At one node, the write comes first.
    std::multimap<int, Owned<kvrope_bound>> launches;
};

void Pass::State::take(int launch, Binding& binding, const std::vector<int>& nodes) {
    if (!binding.launch) return;
    for (const int node : nodes) taken.push_back(graph->nodes[node]);
    launches.emplace(launch, std::move(binding.launch));
}

void Pass::State::take_writes() {
    Factors factors;
    for (auto& [cache, layer, mismatch] : find_layers(graph)) {
        const char* reason = has_side_streams      ? "ggml runs concurrent streams"
                             : !target.slots_agree ? UNKNOWN_SLOTS
                                                   : mismatch;
        Binding binding =
            reason ? Binding{nullptr, reason} : bind_if_safe(graph, *layer, target, factors);
        const std::vector<int> nodes = layer ? layer->nodes() : std::vector<int>();
        report::write(cache, {nodes.size(), binding.reason});
        if (layer) take(layer->launch, binding, nodes);
    }
}

void Pass::State::take_attention() {
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!is_attention(graph->nodes[i])) continue;
        const int hadamard = has_side_streams ? -1 : find_hadamard_after(graph, i);
        Attention attention = {graph->nodes[i], graph->nodes[std::max(i, hadamard)]};
        Binding binding = bind_if_faster(attention, target);
        const auto nodes = attention.hadamard() ? std::vector{i, hadamard} : std::vector{i};
        report::attention(attention.node, {nodes.size(), binding.reason});
        take(i, binding, nodes);
    }
}

Pass::Pass(ggml_cgraph* graph, Target target, bool has_side_streams)
    : state_(new State{graph, target, has_side_streams}) {
    if (is_switched_off()) report::switched_off();
    if (is_idle()) return;
    state_->take_writes();
    state_->take_attention();
    for (ggml_tensor* node : state_->taken) node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    if (graph->n_nodes && is_graph_output(graph->nodes[graph->n_nodes - 1])) report::end_of_model();
}

Pass::~Pass() {
    GGML_ASSERT(state_->launches.empty() && "ggml passed over a kvrope launch");
    for (ggml_tensor* node : state_->taken) node->flags |= GGML_TENSOR_FLAG_COMPUTE;
}

int Pass::next() const {
    return state_->launches.empty() ? state_->graph->n_nodes : state_->launches.begin()->first;
}

void Pass::before(int node, void* stream) {
    while (node == next()) {
        const auto launch = state_->launches.extract(state_->launches.begin());
        // Only kvrope's own kernels are known to read nothing before their wait.
        const bool releases_early = node == next();
        // The nodes have been skipped, so there is no way back. ggml treats its own launches alike.
        if (Device::at(state_->target).launch(launch.mapped().get(), stream, releases_early)) {
            GGML_ABORT("kvrope: %s", kvrope_last_error());
        }
    }
}

}  // namespace kvrope::llama
