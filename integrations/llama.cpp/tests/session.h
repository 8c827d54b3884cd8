// Feeds a context the same tokens each time, and collects its logits.

#pragma once

#include <random>
#include <vector>

#include "llama.h"

class Session {
  public:
    Session(llama_model* model, llama_context* context) : model(model), context(context) {}

    // So many more for each sequence. A long prompt gives only its last logits.
    void tokens(int count) {
        std::vector<llama_token> ids;
        Batch batch;
        for (uint32_t sequence = 0; sequence < llama_n_seq_max(context); sequence++) {
            for (int i = 0; i < count; i++) {
                ids.push_back(random() % vocabulary());
                batch.add(sequence, position + i, count <= MOST_OUTPUTS || i + 1 == count);
            }
        }
        decode(batch, ids.data(), nullptr);
        position += count;
    }

    void image(int rows, int columns) {
        const int patches = rows * columns;
        std::vector<float> values(patches * llama_model_n_embd_inp(model));
        for (float& value : values) value = std::normal_distribution<float>()(random);
        Batch batch;
        for (int i = 0; i < patches; i++) batch.add(0, position, true);
        for (int i = 0; i < patches; i++) batch.positions.push_back(position + i / columns);
        for (int i = 0; i < patches; i++) batch.positions.push_back(position + i % columns);
        batch.positions.resize(GGML_MROPE_SECTIONS * patches);
        decode(batch, nullptr, values.data());
        position += std::max(rows, columns);
    }

    void drop_oldest(int count) {
        llama_memory_t memory = llama_get_memory(context);
        GGML_ASSERT(llama_memory_can_shift(memory) && llama_memory_seq_rm(memory, 0, 0, count));
        llama_memory_seq_add(memory, 0, count, -1, -count);
        position -= count;
    }

    std::vector<float> logits;

  private:
    static constexpr int MOST_OUTPUTS = 64;

    struct Batch {
        void add(llama_seq_id sequence, llama_pos position, bool is_output) {
            sequences.push_back(sequence);
            positions.push_back(position);
            outputs.push_back(is_output);
        }

        std::vector<llama_seq_id> sequences;
        std::vector<llama_pos> positions;
        std::vector<int8_t> outputs;
    };

    int vocabulary() const { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }

    // `llama_batch` is deprecated, but it is the one that every version has.
    void decode(Batch& batch, llama_token* ids, float* embeddings) {
        const int size = batch.outputs.size();
        std::vector<int32_t> ones(size, 1);
        std::vector<llama_seq_id*> lists;
        for (llama_seq_id& sequence : batch.sequences) lists.push_back(&sequence);
        const llama_batch all = {
            size,        ids,          embeddings,          batch.positions.data(),
            ones.data(), lists.data(), batch.outputs.data()};
        GGML_ASSERT(llama_decode(context, all) == 0);
        for (int i = 0; i < size; i++) {
            if (!batch.outputs[i]) continue;
            const float* row = llama_get_logits_ith(context, i);
            logits.insert(logits.end(), row, row + vocabulary());
        }
    }

    llama_model* const model;
    llama_context* const context;
    std::minstd_rand random;
    llama_pos position = 0;
};
