// What a patched ggml back end calls to hand llama.cpp's cache writes and attention to kvrope.

#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ggml-backend.h"
#include "kvrope.h"

namespace kvrope::llama {

// The device that holds a graph's tensors.
struct Target {
    ggml_backend_dev_t ggml;
    kvrope_backend backend;
    int index;
    // Whether this llama.cpp is known to store a token's keys and its values in the same slot.
    bool slots_agree;
};

// Make one while `graph` is optimised, before it is allocated. When it ends, it keeps each launch's
// inputs alive until that launch, and moves what stands in the way behind it. A `Pass` takes fewer
// nodes without this.
class Arranger {
  public:
    Arranger(ggml_cgraph* graph, std::function<bool()> has_side_streams)
        : graph_(graph), has_side_streams_(has_side_streams) {}
    ~Arranger();

  private:
    ggml_cgraph* const graph_;
    const std::function<bool()> has_side_streams_;
};

// Whether `node` is attention that the back end lacks for its cache types, and kvrope will compute.
bool stands_in(const ggml_tensor* node, Target target);

// One walk of a back end over an allocated graph.
//
// While it lives, the nodes that kvrope takes lack GGML_TENSOR_FLAG_COMPUTE. So ggml skips them,
// and none of its own fusions can reach into them.
class Pass {
  public:
    Pass(ggml_cgraph* graph, Target target, bool has_side_streams);
    ~Pass();

    // The node before which the next launch is due, or the graph's node count.
    int next() const;

    // Call before each node, with the stream that will run it.
    void before(int node, void* stream);

  private:
    struct State;
    std::unique_ptr<State> state_;
};

// The log line about the latest whole model that this thread ran.
std::string latest_report();

}  // namespace kvrope::llama
