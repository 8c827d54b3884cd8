// Times llama.cpp's decoding steps deep in a context, without the minutes that its prompt takes.
//
// The cache holds the keys and values of one short prompt, over and over. Each step is taken back,
// so all have the same depth. It prints a line of JSON for each workload.

#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <set>
#include <sstream>

#include "llama-batch.h"
#include "llama-cpp.h"
#include "llama-memory.h"

namespace {

const char* const USAGE =
    "usage: kvrope-speed MODEL.gguf 'K_TYPE V_TYPE SEQUENCES DEPTH TOKENS IS_UNIFIED'...\n";

constexpr int PROMPT = 512, LOGITS_SHOWN = 2048;
// ggml captures a CUDA graph within the first steps.
constexpr size_t WARM_STEPS = 3, FEWEST_STEPS = 5, MOST_STEPS = 64;
constexpr int64_t MICROSECONDS = 250'000;

std::set<ggml_tensor*> caches;
bool notes_caches = false;

ggml_type type_named(const std::string& name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const char* known = ggml_type_name(ggml_type(type));
        if (known && name == known) return ggml_type(type);
    }
    GGML_ABORT("%s is no type", name.c_str());
}

ggml_tensor bytes_of(const ggml_tensor* tensor, size_t offset, size_t size) {
    return {GGML_TYPE_I8,
            tensor->buffer,
            {int64_t(size), 1, 1, 1},
            {1, size, size, size},
            GGML_OP_NONE,
            {},
            0,
            {},
            nullptr,
            0,
            static_cast<char*>(tensor->data) + offset};
}

void repeat_prompt(ggml_tensor* cache) {
    const size_t all = ggml_nbytes(cache);
    for (size_t filled = PROMPT * cache->nb[1]; filled < all; filled *= 2) {
        const size_t size = std::min(filled, all - filled);
        ggml_tensor from = bytes_of(cache, 0, size), to = bytes_of(cache, filled, size);
        ggml_backend_tensor_copy(&from, &to);
    }
}

class Session {
  public:
    Session(llama_model* model, llama_context* context)
        : vocabulary(llama_model_get_vocab(model)),
          context(context),
          memory(llama_get_memory(context)),
          batch(context) {}

    // As in llama-batched-bench, one sequence's prompt follows another's.
    void fill(int sequences, int depth) {
        caches.clear();
        notes_caches = true;
        step(1, 0, PROMPT);
        notes_caches = false;
        std::for_each(caches.begin(), caches.end(), repeat_prompt);
        for (int sequence = 0; sequence < sequences; sequence++) {
            for (int position = 0; position < depth; position += PROMPT) {
                add(sequence, position, std::min(PROMPT, depth - position));
                occupy_slots();
            }
        }
    }

    // Gives the microseconds that it took.
    int64_t step(int sequences, int depth, int tokens) {
        for (int sequence = 0; sequence < sequences; sequence++) add(sequence, depth, tokens);
        const int64_t start = ggml_time_us();
        GGML_ASSERT(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, &batch) == 0);
        llama_synchronize(context);
        const int64_t time = ggml_time_us() - start;
        batch.clear();
        for (int sequence = 0; sequence < sequences; sequence++) {
            llama_memory_seq_rm(memory, sequence, depth, -1);
        }
        return time;
    }

  private:
    void add(int sequence, llama_pos first, int tokens) {
        for (llama_pos position = first; position < first + tokens; position++) {
            const llama_token token = random() % llama_vocab_n_tokens(vocabulary);
            const int index = llama_batch_ext_add_token(&batch, sequence, token);
            GGML_ASSERT(index >= 0 && llama_batch_ext_set_pos(&batch, index, &position));
            llama_batch_ext_set_output_logits(&batch, index, position + 1 == first + tokens);
        }
    }

    // All that decoding the batch would do to the cache, but for writing it.
    void occupy_slots() {
        llama_batch_allocr splitter(1);
        GGML_ASSERT(splitter.init(batch, *vocabulary, false));
        const llama_memory_context_ptr slots = memory->init_batch(splitter, PROMPT, false);
        GGML_ASSERT(slots->get_status() == LLAMA_MEMORY_STATUS_SUCCESS && slots->apply());
        batch.clear();
    }

    const llama_vocab* const vocabulary;
    llama_context* const context;
    const llama_memory_t memory;
    llama_batch_ext batch;
    std::minstd_rand random;
};

void measure(llama_model* model, const char* workload) {
    std::string keys, values;
    int sequences, depth, tokens;
    llama_context_params parameters = llama_context_default_params();
    std::istringstream words(workload);
    words >> keys >> values >> sequences >> depth >> tokens >> parameters.kv_unified;
    if (!words) GGML_ABORT("%s", USAGE);
    parameters.type_k = type_named(keys), parameters.type_v = type_named(values);
    parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    parameters.swa_full = false;
    parameters.n_batch = parameters.n_ubatch = PROMPT;
    parameters.n_seq_max = sequences;
    parameters.n_ctx = sequences * (depth + PROMPT);
    const llama_context_ptr context(llama_init_from_model(model, parameters));
    GGML_ASSERT(context);

    Session session(model, context.get());
    session.fill(sequences, depth);
    for (size_t i = 0; i < WARM_STEPS; i++) session.step(sequences, depth, tokens);
    const float* logits = llama_get_logits_ith(context.get(), -1);
    std::printf("{\"logits\": [%g", logits[0]);
    const int shown = std::min(LOGITS_SHOWN, llama_vocab_n_tokens(llama_model_get_vocab(model)));
    for (int i = 1; i < shown; i++) std::printf(", %g", logits[i]);

    std::vector<int64_t> times;
    const int64_t end = ggml_time_us() + MICROSECONDS;
    while (times.size() < (ggml_time_us() < end ? MOST_STEPS : FEWEST_STEPS)) {
        times.push_back(session.step(sequences, depth, tokens));
    }
    std::sort(times.begin(), times.end());
    std::printf("], \"rate\": %g}\n", 1e6 * sequences * tokens / times[times.size() / 2]);
    std::fflush(stdout);
}

}  // namespace

// Stands in front of ggml's, to find the caches.
ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t scheduler,
                                                   ggml_cgraph* graph) {
    for (int i = 0; notes_caches && i < ggml_graph_n_nodes(graph); i++) {
        const ggml_tensor* node = ggml_graph_node(graph, i);
        if (node->op == GGML_OP_SET_ROWS) caches.insert(node->view_src);
    }
    static const auto next =
        decltype(&ggml_backend_sched_graph_compute_async)(dlsym(RTLD_NEXT, __func__));
    return next(scheduler, graph);
}

int main(int argc, char** argv) {
    if (argc < 3) return std::fputs(USAGE, stderr), 2;
    llama_log_set(
        [](ggml_log_level level, const char* text, void*) {
            if (level != GGML_LOG_LEVEL_DEBUG) std::fputs(text, stderr);
        },
        nullptr);
    llama_backend_init();
    const llama_model_ptr model(llama_model_load_from_file(argv[1], llama_model_default_params()));
    if (!model) return 1;
    for (int i = 2; i < argc; i++) measure(model.get(), argv[i]);
}
