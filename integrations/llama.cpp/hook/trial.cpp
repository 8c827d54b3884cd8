#include "trial.h"

#include <bitset>
#include <cmath>

#include "miniature.h"

namespace kvrope::llama {
namespace {

constexpr int64_t TOKENS = 16, SLOTS = 32;
// ggml's angles, which are f32, are still good here.
constexpr float LAST_POSITION = 1000;
// ggml's kernels want entries in multiples of 256.
constexpr int64_t SEQUENCES = 2, QUERIES = 2, ENTRIES = 256, USED_ENTRIES = 200;

kvrope_status run(Rivals rivals, const Call& call) {
    const kvrope_status status = kvrope_prepared_run(rivals.kernels, &call.op, KVROPE_OWN_STREAM);
    return status == KVROPE_OK ? kvrope_synchronize(rivals.device, KVROPE_OWN_STREAM) : status;
}

ggml_tensor* transformed(Miniature& small, ggml_tensor* tensor, int64_t n) {
    ggml_tensor* matrix = small.input(GGML_TYPE_F32, {n, n, 1, 1}, [&](int64_t i) {
        return (std::bitset<64>(i / n & i % n).count() % 2 ? -1 : 1) / std::sqrt(n);
    });
    ggml_tensor* runs = ggml_reshape_2d(small.context(), tensor, n, ggml_nelements(tensor) / n);
    ggml_tensor* product = ggml_mul_mat(small.context(), matrix, runs);
    ggml_mul_mat_set_hint(product, GGML_HINT_SRC0_IS_HADAMARD);
    return product;
}

// Makes `lane` the same stages in `small`, and gives their last node.
ggml_tensor* shrink(Miniature& small, Lane& lane, ggml_tensor* positions) {
    lane.shape.tokens = TOKENS;
    const Miniature::Sizes sizes = {lane.shape.head_size, lane.shape.heads, TOKENS, 1};
    const auto factors = [&](const ggml_tensor*& tensor) {
        ggml_tensor* own =
            small.input(tensor->type, {tensor->ne[0], 1, 1, 1}, small.uniform(0.5, 2));
        tensor = own;
        return own;
    };
    ggml_tensor* last = small.input(lane.input->type, sizes, small.uniform(-2, 2));
    lane.input = last;
    if (lane.norm) last = small.like(lane.norm, sizes, {last});
    if (lane.weight) last = ggml_mul(small.context(), last, factors(lane.weight));
    if (lane.rope) {
        lane.rope = last = small.like(lane.rope, sizes, {last, positions, lane.rope->src[2]});
    }
    if (lane.hadamard) last = transformed(small, last, lane.hadamard);
    if (lane.divisor) last = ggml_div(small.context(), last, factors(lane.divisor));
    return last;
}

// Stores `heads` as `lane` is stored, in scattered slots.
const ggml_tensor* store(Miniature& small, const Lane& lane, ggml_tensor* heads) {
    ggml_context* context = small.context();
    const int64_t width = lane.shape.heads * lane.shape.head_size;
    const int64_t rows_a_token = is_transposed(lane.result) ? width : 1, row = width / rows_a_token;
    ggml_tensor* cache = ggml_new_tensor_2d(context, lane.result->type, width, SLOTS);
    ggml_tensor* rows = small.input(
        lane.result->src[1]->type, {TOKENS * rows_a_token, 1, 1, 1},
        [&](int64_t i) { return i % rows_a_token * SLOTS + i / rows_a_token * 7 % SLOTS; });
    return ggml_set_rows(context, ggml_reshape_2d(context, cache, row, SLOTS * rows_a_token),
                         ggml_reshape_2d(context, heads, row, TOKENS * rows_a_token), rows);
}

}  // namespace

std::string try_out(Rivals rivals, const Write& original, const kvrope_table* table) {
    Miniature small(rivals.ggml);
    Write write = original;
    const ggml_tensor* rope = write.k.rope;
    const int64_t axes = rope ? rope->src[1]->ne[0] / rope->ne[2] : 1;
    ggml_tensor* positions =
        small.input(GGML_TYPE_I32, {axes * TOKENS, 1, 1, 1}, small.uniform(0, LAST_POSITION));
    std::vector<const ggml_tensor*> results;
    for (Lane* lane : {&write.k, &write.v}) {
        results.push_back(lane->result = store(small, *lane, shrink(small, *lane, positions)));
    }
    if (write.q) results.push_back(write.q->result = shrink(small, *write.q, positions));
    return small.compare(results, [&] { return run(rivals, Call(write, table)); });
}

std::string try_out(Rivals rivals, const Attention& original) {
    Miniature small(rivals.ggml);
    ggml_tensor* const* sources = original.node->src;
    const int64_t heads = sources[flash::Q]->ne[2];
    const auto by_heads = [&](ggml_tensor* tensor) {
        return ggml_permute(small.context(), tensor, 0, 2, 1, 3);
    };
    const auto input = [&](flash::Source index, Miniature::Sizes sizes, Miniature::Values values) {
        return sources[index] ? small.input(sources[index]->type, sizes, values) : nullptr;
    };
    const auto cache = [&](flash::Source index) {
        const int64_t *ne = sources[index]->ne, caches = sources[flash::ROWS] ? 1 : SEQUENCES;
        return input(index, {ne[0], ne[2], ENTRIES, caches}, small.uniform(-1, 1));
    };

    // The scores spread so far that a soft cap shows, and that the sinks compete with the largest.
    const float spread = std::max(2.0f, float_parameter(original.node, flash::SOFT_CAP) / 4);
    const int64_t width = sources[flash::Q]->ne[0];
    const float peak =
        3 * spread / std::abs(float_parameter(original.node, flash::SCALE)) / std::sqrt(width);
    ggml_tensor* q =
        input(flash::Q, {width, heads, QUERIES, SEQUENCES}, small.uniform(-peak, peak));
    ggml_tensor *k = cache(flash::K), *v = cache(flash::V);
    ggml_tensor* sinks = input(flash::SINKS, {heads, 1, 1, 1}, small.uniform(spread, 4 * spread));
    const auto is_used = [](int64_t i) { return i % ENTRIES < USED_ENTRIES; };
    const int64_t mask_heads = sources[flash::MASK] ? sources[flash::MASK]->ne[2] : 1;
    ggml_tensor* mask = input(flash::MASK, {ENTRIES, QUERIES, mask_heads, SEQUENCES},
                              [&](int64_t i) { return is_used(i) && i % 5 ? i % 3 : -INFINITY; });
    ggml_tensor* rows = input(flash::ROWS, {ENTRIES, SEQUENCES, 1, 1},
                              [&](int64_t i) { return is_used(i) ? i * 7 % (ENTRIES - 1) : -1; });

    // ggml gets the caches' values in f16, the one type that all its builds have attention for.
    const auto in_f16 = [&](ggml_tensor* own) {
        return by_heads(small.converted(own, GGML_TYPE_F16));
    };
    ggml_tensor* node = small.like(original.node, {v->ne[0], heads, QUERIES, SEQUENCES},
                                   {by_heads(q), in_f16(k), in_f16(v), mask, sinks, rows});
    const int64_t hadamard = original.hadamard();
    const ggml_tensor* result = hadamard ? transformed(small, node, hadamard) : node;
    k = by_heads(k), v = by_heads(v);
    return small.compare({result}, [&] {
        ggml_tensor own = *node;
        own.src[flash::K] = k, own.src[flash::V] = v;
        return run(rivals, Call(Attention{&own, hadamard ? result : &own}));
    });
}

}  // namespace kvrope::llama
