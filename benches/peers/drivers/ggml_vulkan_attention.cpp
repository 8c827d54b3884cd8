// Times ggml-vulkan's flash attention at the sizes of `kvrope bench --filter attend`, with the mask
// and the layout that llama.cpp gives it. It links to any build of ggml that has Vulkan:
//
//     c++ -O2 ggml_vulkan_attention.cpp -I PREFIX/include -L PREFIX/lib -lggml-base -lggml-vulkan

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "ggml-cpp.h"
#include "ggml-vulkan.h"

namespace {

constexpr int64_t HEADS = 32, KV_HEADS = 8, SIZE = 128;
// Several caches are read in turns, so that none stays in the GPU's own.
constexpr int LAYERS = 4, TURNS = 50, SAMPLES = 20;
// A cache repeats this many heads. The prime keeps neighbouring tokens apart.
constexpr int64_t PERIOD = 1021;
const float SCALE = 1 / std::sqrt(float(SIZE));

// Fills `tensor` with random heads, and gives one period of them as they were stored.
std::vector<float> fill(ggml_tensor* tensor, float bound, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<float> values(PERIOD * SIZE);
    for (float& value : values) value = std::uniform_real_distribution(-bound, bound)(random);
    std::vector<char> bytes(ggml_row_size(tensor->type, values.size()));
    ggml_quantize_chunk(tensor->type, values.data(), bytes.data(), 0, PERIOD, SIZE, nullptr);
    if (const auto decode = ggml_get_type_traits(tensor->type)->to_float) {
        decode(bytes.data(), values.data(), values.size());
    }
    std::vector<char> all(ggml_nbytes(tensor));
    for (size_t at = 0; at < all.size(); at += bytes.size()) {
        std::copy_n(bytes.begin(), std::min(bytes.size(), all.size() - at), all.begin() + at);
    }
    ggml_backend_tensor_set(tensor, all.data(), 0, all.size());
    return values;
}

// The relative error of the first head's output.
double error_of(const ggml_tensor* out, const float* q, const float* k, const float* v,
                int entries) {
    double total = 0, sums[SIZE] = {}, error = 0, size = 0;
    for (int entry = 0; entry < entries; entry++) {
        const int64_t head = entry * KV_HEADS % PERIOD * SIZE;
        const double weight = std::exp(SCALE * std::inner_product(q, q + SIZE, k + head, 0.0));
        total += weight;
        for (int column = 0; column < SIZE; column++) sums[column] += weight * v[head + column];
    }
    float found[SIZE];
    ggml_backend_tensor_get(out, found, 0, sizeof found);
    for (int column = 0; column < SIZE; column++) {
        error += std::pow(found[column] - sums[column] / total, 2);
        size += std::pow(sums[column] / total, 2);
    }
    return std::sqrt(error / size);
}

void measure(ggml_backend* backend, ggml_type type, int sequences, int entries) {
    const ggml_context_ptr context(ggml_init({1 << 22, nullptr, /*no_alloc=*/true}));
    ggml_context* ctx = context.get();
    ggml_tensor* q = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, SIZE, HEADS, 1, sequences);
    ggml_tensor* mask = ggml_new_tensor_4d(ctx, GGML_TYPE_F16, entries, 1, 1, sequences);
    ggml_tensor *caches[2 * LAYERS], *out = nullptr;
    for (auto& cache : caches)
        cache = ggml_new_tensor_4d(ctx, type, SIZE, KV_HEADS, entries, sequences);
    const auto by_head = [&](ggml_tensor* tensor) { return ggml_permute(ctx, tensor, 0, 2, 1, 3); };
    ggml_cgraph* graph = ggml_new_graph(ctx);
    for (int call = 0; call < LAYERS * TURNS; call++) {
        // As in a model, each call waits for the one before: it writes the same output.
        ggml_tensor **layer = caches + call % LAYERS * 2, *before = out;
        out = ggml_flash_attn_ext(ctx, by_head(q), by_head(layer[0]), by_head(layer[1]), mask,
                                  SCALE, 0, 0);
        ggml_flash_attn_ext_set_prec(out, GGML_PREC_F32);
        if (before) out->view_src = before->view_src ? before->view_src : before;
        ggml_build_forward_expand(graph, out);
    }
    const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(ctx, backend));
    ggml_backend_buffer_clear(memory.get(), 0);
    std::vector<float> queries = fill(q, 6, 0), stored[2];
    for (int n = 0; n < 2 * LAYERS; n++) stored[n % 2] = fill(caches[n], 1, 1 + n % 2);

    // The first run compiles the kernels, and the next ones raise the GPU's clocks.
    double best = INFINITY;
    for (int sample = 0; sample < SAMPLES; sample++) {
        const int64_t start = ggml_time_us();
        GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
        best = std::min<double>(best, ggml_time_us() - start);
    }
    const double error = error_of(out, queries.data(), stored[0].data(), stored[1].data(), entries);
    GGML_ASSERT(error < 0.05);
    printf("%s %dx%d: %.1f us, with an error of %.1e\n", ggml_type_name(type), sequences, entries,
           best / (LAYERS * TURNS), error);
}

}  // namespace

int main() {
    const ggml_backend_ptr backend(ggml_backend_vk_init(0));
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
        measure(backend.get(), type, 1, 32768);
        measure(backend.get(), type, 16, 4096);
    }
}
