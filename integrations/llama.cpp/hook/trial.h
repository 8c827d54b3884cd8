// Compares kvrope with ggml itself, so that an operation which has changed its meaning is noticed.
//
// A model's own warm-up would show little: position 0 turns nothing, and a softmax of one entry is
// always 1. So each kind of layer is built again in miniature, with its types and parameters.

#pragma once

#include <string>

#include "call.h"
#include "ggml-backend.h"

namespace kvrope::llama {

struct Rivals {
    ggml_backend_t ggml;
    const kvrope_device* device;
    const kvrope_prepared* kernels;
};

// Each says why kvrope must leave this kind to ggml, or nothing.
std::string try_out(Rivals rivals, const Write& write, const kvrope_table* table);
std::string try_out(Rivals rivals, const Attention& attention);

}  // namespace kvrope::llama
