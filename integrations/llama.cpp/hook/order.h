// A launch does the work of a layer's nodes later than ggml would have. This is about when that
// makes no difference, and how to bring that about.

#pragma once

#include <vector>

#include "layer.h"

namespace kvrope::llama {

// A tensor from outside a layer, and the node of the layer that reads it.
struct Input {
    ggml_tensor* tensor;
    int reader;
};

std::vector<Input> inputs_of(ggml_cgraph* graph, const Layer& layer);

// Why the nodes of `layer` can't wait until its launch, or null. It goes by the addresses of an
// allocated graph, so it holds whatever the allocator was or wasn't told.
const char* find_hazard(ggml_cgraph* graph, const Layer& layer);

// Has the allocator keep `tensor` until the run of views that ends at node `views`, if any.
void keep_alive(ggml_cgraph* graph, ggml_tensor* tensor, int views);

// Some models scale Q after rotating it, and do so before they project K. This moves such nodes
// behind the stores, in a graph that is not allocated yet, so that Q can join the launch.
void postpone_rest_of_queries(ggml_cgraph* graph, const Layer& layer);

}  // namespace kvrope::llama
