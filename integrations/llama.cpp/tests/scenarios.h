// What is run with and without kvrope, and what kvrope must say of it.

#pragma once

#include "troubles.h"

inline std::vector<Scenario> scenarios() {
    const Change q8_0 = cache(GGML_TYPE_Q8_0), deep = depth(600);
    const Change no_flash = [](Setup& setup) {
        setup.context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    };
    const Change shift = [](Setup& setup) { setup.shifts = true; };
    const Change image = [](Setup& setup) { setup.has_image = true; };
    const Change lora = [](Setup& setup) { setup.adapter = "qwen3-lora"; };
    const Change yarn = [](Setup& setup) {
        setup.context.rope_scaling_type = LLAMA_ROPE_SCALING_TYPE_YARN;
        setup.context.rope_freq_scale = 0.25;
        setup.context.yarn_orig_ctx = 64;
    };
    const Change watch_norms = [](Setup& setup) {
        setup.context.cb_eval = [](ggml_tensor* node, bool asks, void*) {
            return !asks || std::strstr(node->name, "Kcur_normed");
        };
    };

    // Every write has two stores. Q and K add a node each for a rotation and two each for a norm,
    // and a quantised cache adds three for Hadamard. Each scale tensor adds one. Attention is one
    // node, and a quantised V adds one for Hadamard.
    std::vector<Scenario> all = {
        {"llama", "freq_factors", took(4), took(1)},
        {"llama", "YaRN", took(4), took(1), {yarn}},
        {"llama", "no flash attention", took(4), "", {no_flash}},
        {"llama", "context shift", took(4), took(1), {shift}},
        {"llama", "context shift, q8_0", took(7), took(2), {shift, q8_0}},
        {"llama", "a draft", took(4), took(1), {last_step(8)}},
        {"llama", "a prompt", took(4), left("ggml is faster for this batch"), {last_step(64)}},
        {"llama", "deep", took(4), took(1), {deep}},
        {"llama", "deep, parallel, q8_0", took(7), took(2), {deep, parallel, q8_0}},
        {"llama",
         "deep, unified drafts, q8_0",
         took(7),
         took(2),
         {deep, parallel, unified, q8_0, last_step(3)}},
        {"qwen2", "biases", took(4), took(1)},
        {"qwen3", "parallel", took(8), took(1), {parallel}},
        {"qwen3", "parallel, q8_0", took(11), took(2), {parallel, q8_0}},
        {"qwen3", "parallel in one cache", took(8), took(1), {parallel, unified}},
        {"qwen3", "parallel, no flash attention", took(8), "", {parallel, no_flash}},
        {"qwen3",
         "q8_0 keys, f16 values",
         took(10),
         took(1),
         {cache(GGML_TYPE_Q8_0, GGML_TYPE_F16)}},
        {"qwen3",
         "q8_0 keys, q4_0 values",
         took(11),
         took(2),
         {cache(GGML_TYPE_Q8_0, GGML_TYPE_Q4_0)}},
        {"qwen3", "LoRA", took(8), took(1), {lora}},
        {"qwen3", "LoRA, q8_0", took(11), took(2), {lora, q8_0}},
        {"qwen3", "a callback reads K after its norm", took(3), took(1), {watch_norms}},
        {"qwen3moe", "experts", took(8), took(1)},
        {"qwen2vl", "mrope", took(4), took(1), {image}},
        {"qwen3vl", "interleaved mrope, q8_0", took(11), took(2), {image, q8_0}},
        {"gemma2", "soft cap", took(4), took(1)},
        {"gemma2", "soft cap, unified, q8_0", took(6), took(2), {parallel, unified, q8_0}},
        {"gemma3", "sliding window, scaled Q", took(8, 6), took(1, 6), {deep}},
        {"gemma3", "sliding window, q8_0, parallel", took(10, 6), took(2, 6), {q8_0, parallel}},
        {"gemma3", "sliding window, context shift", took(8, 6), took(1, 6), {shift}},
        {"gemma4", "normed V", took(9), took(1)},
        {"gpt-oss", "sinks", took(4), took(1)},
        {"gpt-oss", "sinks, unified, q8_0", took(7), took(2), {parallel, unified, q8_0}},
        {"phi3", "packed, partial rotation", took(4), took(1)},
        {"phi3", "packed, no flash attention", took(5), "", {no_flash}},
        {"phi3", "packed, q8_0", took(6), took(2), {q8_0}},
        {"olmo2", "norm across heads", took(4), took(1)},
        {"hunyuan", "norm after the rotation", took(6), took(1)},
        {"deepseek2", "latent attention", left("no values go with the keys"), "", {no_flash}},
    };
    for (int index = 0; index < GGML_TYPE_COUNT; index++) {
        const ggml_type type = ggml_type(index);
        const kvrope_dtype dtype = ggml_type_name(type) ? kvrope::dtype_of(type) : 0;
        if (!dtype || dtype == KVROPE_I32 || dtype == KVROPE_I64) continue;
        const int hadamards = ggml_is_quantized(type);
        all.push_back({"qwen3",
                       ggml_type_name(type),
                       took(8 + 3 * hadamards),
                       took(1 + hadamards),
                       {cache(type)}});
        if (dtype != KVROPE_F8E4M3) continue;
        all.push_back({"llama-scaled", "fp8 with scale tensors", took(6), took(1), {cache(type)}});
        all.push_back({"llama-scaled",
                       "fp8 values with a scale tensor",
                       took(5),
                       took(1),
                       {cache(GGML_TYPE_F16, type)}});
    }
    for (const Scenario& scenario : troubles::scenarios()) all.push_back(scenario);
    return all;
}

// These have no report, since the layers of a model of your own must simply all be taken.
inline std::vector<Scenario> scenarios_for_own(const std::string& model) {
    const Change q8_0 = cache(GGML_TYPE_Q8_0);
    return {
        {model, "f16", "", ""},
        {model, "deep, q8_0", "", "", {depth(4096), q8_0}},
        {model, "deep, unified, q8_0", "", "", {depth(1024), parallel, unified, q8_0}},
    };
}
