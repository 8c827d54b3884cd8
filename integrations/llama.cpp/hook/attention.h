// Finds the attention in a llama.cpp graph that can become one `Attend`.

#pragma once

#include "nodes.h"

namespace kvrope::llama {

struct Attention {
    // A FLASH_ATTN_EXT node.
    const ggml_tensor* node;
    // The Hadamard transform that follows it, or else that node again.
    const ggml_tensor* result = node;

    uint32_t hadamard() const { return result == node ? 0 : result->ne[0]; }
};

// The node that transforms the result of the FLASH_ATTN_EXT at `index`, or -1. Nothing else reads
// that result, and nothing is computed between the two.
int find_hadamard_after(ggml_cgraph* graph, int index);

// These two ask about a FLASH_ATTN_EXT node.
bool has_f16_caches(const ggml_tensor* node);
bool is_faster_in_kvrope(const ggml_tensor* node);

}  // namespace kvrope::llama
