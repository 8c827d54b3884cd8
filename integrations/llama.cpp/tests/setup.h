// The terms in which scenarios are written.

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cpu-host.h"
#include "llama.h"

struct Setup {
    llama_context_params context;
    std::string adapter;
    // The tokens of a further prompt, which each sequence gets before it decodes.
    int depth = 0;
    // The tokens that each sequence gets in the last step.
    int last_step = 1;
    bool shifts = false;
    // Part of the prompt is embeddings, with other positions on each axis.
    bool has_image = false;
    // Only the CPU's host can cause it.
    std::optional<Trouble> trouble;
};

using Change = std::function<void(Setup&)>;

struct Scenario {
    std::string model;
    std::string name;
    // What kvrope must say of the last step's writes and of its attention.
    std::string writes, attention;
    std::vector<Change> changes = {};

    std::string report() const {
        return writes + (attention.empty() ? "" : "; attention: " + attention);
    }
};

// All of a model's layers are taken, each in place of so many nodes.
inline std::string took(int nodes, int layers = 2) {
    const std::string count = std::to_string(layers);
    return "took " + count + " of " + count + " layers, in place of " +
           std::to_string(layers * nodes) + " nodes";
}

inline std::string left(const std::string& reason) {
    return "took 0 of 2 layers; left 2: " + reason;
}

inline Change cache(ggml_type keys, ggml_type values) {
    return [=](Setup& setup) { setup.context.type_k = keys, setup.context.type_v = values; };
}

inline Change cache(ggml_type type) { return cache(type, type); }

inline Change depth(int tokens) {
    return [=](Setup& setup) { setup.depth = tokens; };
}

inline Change last_step(int tokens) {
    return [=](Setup& setup) { setup.last_step = tokens; };
}

inline void parallel(Setup& setup) { setup.context.n_seq_max = 3; }

inline void unified(Setup& setup) { setup.context.kv_unified = true; }
