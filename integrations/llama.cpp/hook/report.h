// The log line. A model's graph can reach the GPUs in many pieces, so their layers are added up.

#pragma once

#include <string>

#include "nodes.h"

namespace kvrope::llama::report {

// The one reason that is no cause for a warning.
inline constexpr char SLOWER[] = "ggml is faster for this batch";

// Either kvrope took a layer's part in place of `nodes` nodes, or it left them for `reason`.
struct Outcome {
    size_t nodes;
    std::string reason;
};

void write(const ggml_tensor* cache, const Outcome& outcome);
void attention(const ggml_tensor* node, const Outcome& outcome);

// Logs the layers noted since the last call, unless that very line has been logged before.
void end_of_model();

void switched_off();
void cannot_stand_in(const std::string& reason);

}  // namespace kvrope::llama::report
