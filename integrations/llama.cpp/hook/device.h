// Turns layers into launches of kvrope.

#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "kvrope-llama.h"
#include "trial.h"

namespace kvrope::llama {

// A launch that is ready to go, or why there is none.
struct Binding {
    Owned<kvrope_bound> launch;
    std::string reason;
};

// The values of the `freq_factors` tensors that one pass has read. They are read anew in each pass,
// since another model may have taken their address.
using Factors = std::map<const ggml_tensor*, std::vector<float>>;

// While one lives, this thread's calls into ggml get ggml's own work and answers.
class StockOnly {
  public:
    StockOnly() { depth_++; }
    ~StockOnly() { depth_--; }
    static bool is_wanted() { return depth_; }

  private:
    static inline thread_local int depth_ = 0;
};

// One GPU's kernels and tables, shared by all of llama.cpp's contexts and threads.
class Device {
  public:
    // Opened on first use, and never closed: ggml's captured graphs point into it.
    static Device& at(Target target);

    // The first layer of a kind compiles the kernels for all batch sizes, and tries them out.
    Binding bind(const Write& write, Factors& factors);
    Binding bind(const Attention& attention);

    // Why attention of this kind can't be bound, or nothing. It needs no memory.
    std::string refusal(const Attention& attention);

    kvrope_status launch(const kvrope_bound* bound, void* stream, bool releases_early);

  private:
    explicit Device(Target target);

    struct Kernels {
        std::shared_ptr<kvrope_prepared> prepared;
        std::string failure;
    };

    // `work` is what `call` was made from.
    template <typename... Work>
    Kernels kernels_for(const Call& call, const Work&... work);

    static Binding bind(const Call& call, const Kernels& kernels);

    std::mutex mutex_;
    std::string failure_;
    const bool is_cuda_;
    kvrope_device* const device_;
    // For trials alone, so that they touch no stream of a model's.
    const ggml_backend_t ggml_;
    Tables tables_;
    std::map<std::vector<int64_t>, Kernels> kernels_;
};

}  // namespace kvrope::llama
