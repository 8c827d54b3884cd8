// A layer's write or its attention, as a `kvrope_op`.

#pragma once

#include <deque>
#include <vector>

#include "attention.h"
#include "layer.h"

namespace kvrope::llama {

// It owns the structs that the operation points to.
class Call {
  public:
    Call(const Write& write, const kvrope_table* table);
    explicit Call(const Attention& attention);
    Call(const Call&) = delete;

    kvrope_op op = blank<kvrope_op>();
    // All that the best kernels and the nodes' meaning depend on. No batch changes it.
    std::vector<int64_t> kind;

  private:
    const kvrope_tensor* keep(const kvrope_tensor& tensor);
    const kvrope_tensor* keep_cache(const Lane& lane);
    void add(const Lane& lane, const kvrope_tensor*& input, const kvrope_stages*& stages);
    void add_parameters(const ggml_tensor* node);

    std::deque<kvrope_tensor> tensors_;
    std::deque<kvrope_stages> stages_;
};

}  // namespace kvrope::llama
