#include "attention.h"

#include "lane.h"

namespace kvrope::llama {
namespace {

// kvrope reads a head of the cache once for every 16 queries. ggml reads it once for many more, but
// first copies the whole of a cache to f16 if it has another type.
constexpr int64_t MOST_QUERIES_ON_F16 = 16, MOST_QUERIES = 64;

}  // namespace

int find_hadamard_after(ggml_cgraph* graph, int index) {
    const ggml_tensor* node = graph->nodes[index];
    const int next = next_to_compute(graph, index);
    if (is_graph_output(node) || ggml_node_get_use_count(graph, index) != 1) return -1;
    const Shape shape = {node->ne[2] * node->ne[3], node->ne[1], node->ne[0]};
    const Lane lane =
        lane_ending_at({graph, index + 1, next + 1}, graph->nodes[next], shape, false);
    return lane.hadamard && lane.input == node ? next : -1;
}

bool has_f16_caches(const ggml_tensor* node) {
    return node->src[flash::K]->type == GGML_TYPE_F16 && node->src[flash::V]->type == GGML_TYPE_F16;
}

bool is_faster_in_kvrope(const ggml_tensor* node) {
    const ggml_tensor *q = node->src[flash::Q], *k = node->src[flash::K];
    const bool is_sparse = node->op_params[flash::MOST_ENTRIES_SEEN];
    const int64_t queries = q->ne[1] * q->ne[2] / k->ne[2];
    return !is_sparse && queries <= (has_f16_caches(node) ? MOST_QUERIES_ON_F16 : MOST_QUERIES);
}

}  // namespace kvrope::llama
