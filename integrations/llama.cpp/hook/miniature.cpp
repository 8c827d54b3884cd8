#include "miniature.h"

#include "ggml-alloc.h"
#include "relative-error.h"

namespace kvrope::llama {
namespace {

constexpr size_t MOST_TENSORS = 128;

// Rounding stays well below this, even where a 4-bit code flips.
constexpr double TOLERANCE = 1e-3;

template <typename Element>
void store(const std::vector<float>& values, void* bytes) {
    std::copy(values.begin(), values.end(), static_cast<Element*>(bytes));
}

std::vector<uint8_t> encode(const std::vector<float>& values, ggml_type type) {
    std::vector<uint8_t> bytes(ggml_row_size(type, values.size()));
    if (const ggml_from_float_t from_float = ggml_get_type_traits(type)->from_float_ref) {
        from_float(values.data(), bytes.data(), values.size());
    } else if (type == GGML_TYPE_I32) {
        store<int32_t>(values, bytes.data());
    } else if (type == GGML_TYPE_I64) {
        store<int64_t>(values, bytes.data());
    } else {
        store<float>(values, bytes.data());
    }
    return bytes;
}

std::vector<float> decode(const std::vector<uint8_t>& bytes, const ggml_tensor* tensor) {
    std::vector<float> values(ggml_nelements(tensor));
    if (const ggml_to_float_t to_float = ggml_get_type_traits(tensor->type)->to_float) {
        to_float(bytes.data(), values.data(), values.size());
    } else {
        std::memcpy(values.data(), bytes.data(), bytes.size());
    }
    return values;
}

std::vector<float> read(const ggml_tensor* tensor) {
    std::vector<uint8_t> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    return decode(bytes, tensor);
}

}  // namespace

Miniature::Miniature(ggml_backend_t backend)
    : backend_(backend),
      context_(ggml_init(
          {MOST_TENSORS * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true})) {}

Miniature::Values Miniature::uniform(float least, float most) {
    return [=](int64_t) { return std::uniform_real_distribution<float>(least, most)(random_); };
}

ggml_tensor* Miniature::input(ggml_type type, Sizes sizes, const Values& values) {
    ggml_tensor* tensor = ggml_new_tensor(context(), type, sizes.size(), sizes.data());
    std::vector<float> all(ggml_nelements(tensor));
    for (size_t i = 0; i < all.size(); i++) all[i] = values(i);
    inputs_[tensor] = encode(all, type);
    return tensor;
}

ggml_tensor* Miniature::converted(const ggml_tensor* input, ggml_type type) {
    ggml_tensor* tensor = ggml_new_tensor(context(), type, GGML_MAX_DIMS, input->ne);
    inputs_[tensor] = encode(decode(inputs_.at(input), input), type);
    return tensor;
}

ggml_tensor* Miniature::like(const ggml_tensor* original, Sizes sizes,
                             std::initializer_list<ggml_tensor*> sources) {
    ggml_tensor* node = ggml_new_tensor(context(), original->type, sizes.size(), sizes.data());
    node->op = original->op;
    std::memcpy(node->op_params, original->op_params, sizeof node->op_params);
    std::copy(sources.begin(), sources.end(), node->src);
    return node;
}

void Miniature::reset(ggml_backend_buffer_t buffer) const {
    ggml_backend_buffer_clear(buffer, 0);
    for (const auto& [tensor, bytes] : inputs_) {
        ggml_backend_tensor_set(const_cast<ggml_tensor*>(tensor), bytes.data(), 0, bytes.size());
    }
}

std::string Miniature::compare(const std::vector<const ggml_tensor*>& results,
                               const std::function<kvrope_status()>& launch) {
    const char* const no_result = "ggml has no result to compare with";
    ggml_cgraph* graph = ggml_new_graph(context());
    for (const ggml_tensor* result : results) {
        ggml_build_forward_expand(graph, const_cast<ggml_tensor*>(result));
    }
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!ggml_backend_supports_op(backend_, graph->nodes[i])) return no_result;
    }
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context(), backend_));
    if (!buffer) return no_result;

    reset(buffer.get());
    if (ggml_backend_graph_compute(backend_, graph) != GGML_STATUS_SUCCESS) return no_result;
    std::vector<std::vector<float>> expected(results.size());
    std::transform(results.begin(), results.end(), expected.begin(), read);

    reset(buffer.get());
    if (launch() != KVROPE_OK) return kvrope_last_error();
    for (size_t i = 0; i < results.size(); i++) {
        if (!(relative_error(read(results[i]), expected[i]) < TOLERANCE)) {
            return "kvrope's result differs from ggml's";
        }
    }
    return {};
}

}  // namespace kvrope::llama
