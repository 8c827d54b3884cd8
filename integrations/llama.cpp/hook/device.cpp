#include "device.h"

namespace kvrope::llama {
namespace {

// A table is made ahead of the graph, so only a model's weights can go into it.
bool is_weight(const ggml_tensor* tensor) {
    const ggml_backend_buffer_t buffer = owner_of(tensor)->buffer;
    return ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

std::vector<float> factors_of(const ggml_tensor* rope, Factors& known) {
    const ggml_tensor* tensor = rope->src[2];
    if (!tensor) return {};
    std::vector<float>& values = known[tensor];
    if (values.empty()) {
        values.resize(tensor->ne[0]);
        ggml_backend_tensor_get(tensor, values.data(), 0, values.size() * sizeof(float));
    }
    return {values.begin(), values.begin() + rope_of(rope).dims / 2};
}

kvrope_device* open(Target target, std::string& failure) {
    kvrope_device* device = nullptr;
    if (kvrope_device_open(target.backend, target.index, &device) != KVROPE_OK) {
        failure = kvrope_last_error();
    }
    return device;
}

}  // namespace

Device& Device::at(Target target) {
    static std::mutex mutex;
    static auto& devices = *new std::map<std::pair<kvrope_backend, int>, Device*>;
    const std::lock_guard lock(mutex);
    Device*& device = devices[{target.backend, target.index}];
    if (!device) device = new Device(target);
    return *device;
}

Device::Device(Target target)
    : is_cuda_(target.backend == KVROPE_BACKEND_CUDA),
      device_(open(target, failure_)),
      ggml_(ggml_backend_dev_init(target.ggml, nullptr)),
      tables_(device_) {}

template <typename... Work>
Device::Kernels Device::kernels_for(const Call& call, const Work&... work) {
    if (const auto found = kernels_.find(call.kind); found != kernels_.end()) return found->second;
    if (!device_) return {nullptr, failure_};
    // What is wrong with this one layer must not be remembered for its whole kind.
    if (kvrope_check(device_, &call.op) != KVROPE_OK) return {nullptr, kvrope_last_error()};
    kvrope_prepared* prepared = nullptr;
    const StockOnly stock;
    const std::string failure = kvrope_prepare(device_, &call.op, &prepared) == KVROPE_OK
                                    ? try_out({ggml_, device_, prepared}, work...)
                                    : kvrope_last_error();
    return kernels_[call.kind] = {{prepared, Free()}, failure};
}

Binding Device::bind(const Call& call, const Kernels& kernels) {
    if (!kernels.failure.empty()) return {nullptr, kernels.failure};
    kvrope_bound* bound = nullptr;
    const bool failed = kvrope_bind(kernels.prepared.get(), &call.op, &bound) != KVROPE_OK;
    return {Owned<kvrope_bound>(bound), failed ? kvrope_last_error() : ""};
}

Binding Device::bind(const Write& write, Factors& factors) {
    const std::lock_guard lock(mutex_);
    const kvrope_table* table = nullptr;
    if (const ggml_tensor* rope = write.k.rope; rope && device_) {
        if (rope->src[2] && !is_weight(rope->src[2])) {
            return {nullptr, "the rotation's frequencies are not weights on this device"};
        }
        table = tables_.of(rope, factors_of(rope, factors));
        if (!table) return {nullptr, kvrope_last_error()};
    }
    const Call call(write, table);
    return bind(call, kernels_for(call, write, table));
}

Binding Device::bind(const Attention& attention) {
    const std::lock_guard lock(mutex_);
    const Call call(attention);
    return bind(call, kernels_for(call, attention));
}

std::string Device::refusal(const Attention& attention) {
    const std::lock_guard lock(mutex_);
    return kernels_for(Call(attention), attention).failure;
}

kvrope_status Device::launch(const kvrope_bound* bound, void* stream, bool releases_early) {
    if (!is_cuda_) return kvrope_bound_launch(bound, stream);
    const std::lock_guard lock(mutex_);
    const kvrope_status status =
        kvrope_device_set(device_, KVROPE_OPTION_EARLY_RELEASE, releases_early);
    return status == KVROPE_OK ? kvrope_bound_launch(bound, stream) : status;
}

}  // namespace kvrope::llama
