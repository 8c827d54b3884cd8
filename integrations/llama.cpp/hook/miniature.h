// A small graph of made-up values, which ggml and kvrope can both compute.

#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "ggml-cpp.h"
#include "nodes.h"

namespace kvrope::llama {

class Miniature {
  public:
    using Sizes = std::array<int64_t, GGML_MAX_DIMS>;
    // The value of each element, by its index.
    using Values = std::function<float(int64_t)>;

    explicit Miniature(ggml_backend_t backend);

    ggml_context* context() const { return context_.get(); }

    Values uniform(float least, float most);

    ggml_tensor* input(ggml_type type, Sizes sizes, const Values& values);

    // An input with the values of `input`, as ggml decodes them.
    ggml_tensor* converted(const ggml_tensor* input, ggml_type type);

    // A node with the operation and the parameters of `original`.
    ggml_tensor* like(const ggml_tensor* original, Sizes sizes,
                      std::initializer_list<ggml_tensor*> sources);

    // Allocates the graph, and computes `results` with ggml and then by `launch`, which must wait.
    // Says what went wrong, or nothing if the two agree.
    std::string compare(const std::vector<const ggml_tensor*>& results,
                        const std::function<kvrope_status()>& launch);

  private:
    void reset(ggml_backend_buffer_t buffer) const;

    const ggml_backend_t backend_;
    const ggml_context_ptr context_;
    std::minstd_rand random_;
    std::map<const ggml_tensor*, std::vector<uint8_t>> inputs_;
};

}  // namespace kvrope::llama
