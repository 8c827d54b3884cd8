// Graphs that are made unsafe on purpose, and a ggml whose operations have changed their meaning.

#pragma once

#include <cstring>

#include "ggml-kvrope.h"
#include "setup.h"

namespace troubles {

inline Change having(bool Trouble::*flag) {
    return [=](Setup& setup) { setup.trouble.emplace().*flag = true; };
}

inline Change tampering(decltype(Trouble::tamper) tamper) {
    return [=](Setup& setup) { setup.trouble.emplace().tamper = tamper; };
}

inline Change redefining(decltype(Trouble::redefine) redefine) {
    return [=](Setup& setup) { setup.trouble.emplace().redefine = redefine; };
}

inline bool stores_keys(const ggml_tensor* node) {
    return node->op == GGML_OP_SET_ROWS && std::strstr(node->name, "cache_k");
}

inline bool attends(const ggml_tensor* node) { return node->op == GGML_OP_FLASH_ATTN_EXT; }

inline void output_keys(ggml_cgraph*, ggml_tensor* node) {
    if (stores_keys(node)) ggml_set_output(node->src[0]->src[0]);
}

inline void output_store(ggml_cgraph*, ggml_tensor* node) {
    if (stores_keys(node)) node->flags |= GGML_TENSOR_FLAG_OUTPUT;
}

inline void output_attention(ggml_cgraph*, ggml_tensor* node) {
    if (attends(node)) ggml_set_output(node);
}

inline void rename_slots(ggml_cgraph*, ggml_tensor* node) {
    if (stores_keys(node)) ggml_set_name(node->src[1], "slots");
}

// The use count is all that shows of a reader on another device.
inline void share_normed_keys(ggml_cgraph* graph, ggml_tensor* node) {
    if (!stores_keys(node)) return;
    const ggml_tensor* normed = node->src[0]->src[0]->src[0];
    graph->use_counts[ggml_hash_find(&graph->visited_hash_set, normed)]++;
}

inline void add_alibi(ggml_cgraph*, ggml_tensor* node) {
    if (attends(node)) ggml_set_op_params_f32(node, kvrope::flash::ALIBI, 8);
}

inline void add_parameter(ggml_cgraph*, ggml_tensor* node) {
    if (attends(node) || stores_keys(node)) node->op_params[12] = 1;
}

inline void add_source(ggml_cgraph*, ggml_tensor* node) {
    if (attends(node) || node->op == GGML_OP_ROPE) node->src[GGML_MAX_SRC - 1] = node->src[1];
}

template <ggml_op op, int parameter>
void grow(ggml_tensor* node) {
    if (node->op != op) return;
    ggml_set_op_params_f32(node, parameter, 1.25f * ggml_get_op_params_f32(node, parameter));
}

inline void ignore_sinks(ggml_tensor* node) {
    if (attends(node)) node->src[kvrope::flash::SINKS] = nullptr;
}

inline std::vector<Scenario> scenarios() {
    using namespace kvrope;
    constexpr int ROPE_BASE = 5;
    const Change q8_0 = cache(GGML_TYPE_Q8_0), unarranged = having(&Trouble::skips_arranging);
    const std::string unknown = left("a node has a parameter or source that kvrope lacks");
    const std::string slots = left("keys and values may go to different slots");
    const std::string differs = left("kvrope's result differs from ggml's");
    // A process tries each kind of layer once, so each redefinition has types that nothing else
    // has.
    const auto keys_in = [](ggml_type type) { return cache(type, GGML_TYPE_F16); };
    return {
        {"qwen3", "K is an output", took(2), took(1), {tampering(output_keys)}},
        {"qwen3", "K's norm has a second reader", took(6), took(1), {tampering(share_normed_keys)}},
        {"qwen3",
         "a store is an output",
         left("a store is a graph output"),
         took(1),
         {tampering(output_store)}},
        {"qwen3", "attention is an output", took(11), took(1), {tampering(output_attention), q8_0}},
        {"qwen3", "unknown slots", slots, took(1), {tampering(rename_slots)}},
        {"qwen3", "slots are given otherwise", slots, took(1), {having(&Trouble::doubts_slots)}},
        {"qwen3", "ALiBi", took(8), unknown, {tampering(add_alibi)}},
        {"qwen3", "a new parameter", unknown, unknown, {tampering(add_parameter)}},
        {"qwen3", "a new source", took(2), unknown, {tampering(add_source)}},
        {"qwen3",
         "concurrent streams",
         left("ggml runs concurrent streams"),
         took(1),
         {having(&Trouble::has_side_streams), q8_0}},
        {"llama",
         "not arranged, q8_0",
         left("an input's memory is reused early"),
         took(1),
         {unarranged, q8_0}},
        {"gemma3", "not arranged, so without Q", took(7, 6), took(1, 6), {unarranged, q8_0}},
        {"qwen3",
         "a prompt that ggml has no kernel for",
         took(11),
         took(2),
         {having(&Trouble::lacks_quantised_attention), cache(GGML_TYPE_IQ4_NL), last_step(64)}},
        {"llama",
         "ggml's rotation has changed",
         differs,
         took(1),
         {redefining(grow<GGML_OP_ROPE, ROPE_BASE>), keys_in(GGML_TYPE_BF16)}},
        {"llama",
         "ggml's scale has changed",
         took(6),
         differs,
         {redefining(grow<GGML_OP_FLASH_ATTN_EXT, flash::SCALE>), keys_in(GGML_TYPE_Q5_0)}},
        {"gemma2",
         "ggml's soft cap has changed",
         took(4),
         differs,
         {redefining(grow<GGML_OP_FLASH_ATTN_EXT, flash::SOFT_CAP>), keys_in(GGML_TYPE_BF16)}},
        {"gpt-oss",
         "ggml ignores sinks",
         took(4),
         differs,
         {redefining(ignore_sinks), keys_in(GGML_TYPE_BF16)}},
    };
}

}  // namespace troubles
