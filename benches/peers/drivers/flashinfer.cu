// `append_kv` from bf16 in FlashInfer: its one fused kernel into fp8, else rope and then append.

#include <algorithm>
#include <cmath>
#include <flashinfer/page.cuh>
#include <flashinfer/pos_enc.cuh>
#include <numeric>
#include <string_view>
#include <vector>

#include "driver.h"

namespace {

using bf16 = nv_bfloat16;
using fp8 = __nv_fp8_e4m3;

template <typename T>
T* data(const View& view) {
    return static_cast<T*>(view.data);
}

template <typename T>
std::vector<T> download(const View& view) {
    std::vector<T> values(view.shape[0]);
    cudaMemcpy(values.data(), view.data, values.size() * sizeof(T), cudaMemcpyDeviceToHost);
    return values;
}

template <typename T>
struct Uploaded {
    T* data = nullptr;

    explicit Uploaded(const std::vector<T>& values) {
        cudaMalloc(&data, values.size() * sizeof(T));
        cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
    }
    Uploaded(const Uploaded&) = delete;
    ~Uploaded() { cudaFree(data); }
};

// For each position, its cosines and then its sines.
std::vector<float> cos_sin_table(const Call& call) {
    const std::vector<int32_t> positions = download<int32_t>(call.positions);
    const size_t size = call.src.shape[2], pairs = size / 2;
    std::vector<float> table((*std::max_element(positions.begin(), positions.end()) + 1) * size);
    for (size_t pair = 0; pair < pairs; pair++) {
        const double frequency = std::pow(call.rope_base, -double(pair) / pairs);
        for (const int32_t position : positions) {
            table[position * size + pair] = std::cos(position * frequency);
            table[position * size + pairs + pair] = std::sin(position * frequency);
        }
    }
    return table;
}

std::vector<int32_t> narrowed(const std::vector<int64_t>& values) {
    return {values.begin(), values.end()};
}

std::vector<int32_t> count_to(size_t end) {
    std::vector<int32_t> values(end);
    std::iota(values.begin(), values.end(), 0);
    return values;
}

// The layers share their positions and slots. The slots become the page table of one request
// whose pages hold a token each.
class Layers {
  public:
    Layers(const Call* first, uint64_t count, cudaStream_t stream)
        : calls(first, first + count),
          stream(stream),
          tokens(first->src.shape[0]),
          q_heads(first->q.shape[1]),
          kv_heads(first->src.shape[1]),
          size(first->src.shape[2]),
          cos_sin(cos_sin_table(*first)),
          pages(narrowed(download<int64_t>(first->rows))),
          page_range({0, int32_t(tokens)}),
          last_page_length({1}),
          request_of_token(std::vector<int32_t>(tokens)),
          place_of_token(count_to(tokens)) {}

    cudaError_t launch() const {
        for (const Call& call : calls) {
            const bool to_fp8 = std::string_view(call.dst.dtype) == "f8e4m3";
            FLASHINFER_CUDA_CALL(to_fp8 ? fused(call) : rope_then_append(call));
        }
        return cudaSuccess;
    }

  private:
    template <typename T>
    flashinfer::paged_kv_t<T, int32_t> cache(const Call& call) const {
        return {kv_heads,
                /*page_size=*/1,
                size,
                /*batch_size=*/1,
                flashinfer::QKVLayout::kNHD,
                data<T>(call.dst),
                data<T>(call.v_cache),
                pages.data,
                page_range.data,
                last_page_length.data};
    }

    cudaError_t rope_then_append(const Call& call) const {
        const size_t q_row = q_heads * size, kv_row = kv_heads * size;
        bf16* rotated_k = data<bf16>(call.scratch);
        FLASHINFER_CUDA_CALL(flashinfer::BatchQKApplyRotaryPosIdsCosSinCache(
            data<bf16>(call.q), data<bf16>(call.src), data<bf16>(call.q_out), rotated_k,
            cos_sin.data, data<int32_t>(call.positions), tokens, q_heads, kv_heads, size, size,
            q_row, size, kv_row, size, q_row, size, kv_row, size, /*interleave=*/false, stream));
        return flashinfer::AppendPagedKVCache(cache<bf16>(call), rotated_k, data<bf16>(call.v),
                                              request_of_token.data, place_of_token.data, tokens,
                                              kv_row, size, kv_row, size, stream);
    }

    cudaError_t fused(const Call& call) const {
        const size_t q_row = q_heads * size, kv_row = kv_heads * size;
        return flashinfer::RopeQuantizeAppendPagedKVCache<bf16, int32_t, int32_t, fp8>(
            data<bf16>(call.q), data<bf16>(call.src), nullptr, nullptr, data<bf16>(call.v),
            data<fp8>(call.q_out), nullptr, cache<fp8>(call), request_of_token.data,
            place_of_token.data, cos_sin.data, data<int32_t>(call.positions), tokens, q_heads,
            kv_heads, size, /*no_rope_dim=*/0, q_row, size, 0, 0, q_row, size, 0, 0, kv_row, size,
            0, 0, kv_row, size, /*quant_scale_q=*/1, /*quant_scale_kv=*/1, /*interleave=*/false,
            /*enable_pdl=*/true, stream);
    }

    std::vector<Call> calls;
    cudaStream_t stream;
    uint32_t tokens, q_heads, kv_heads, size;
    Uploaded<float> cos_sin;
    Uploaded<int32_t> pages, page_range, last_page_length, request_of_token, place_of_token;
};

const char* message(cudaError_t error) {
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Never destroyed at exit, when the CUDA runtime may already be gone.
Layers* current = nullptr;

}  // namespace

const char* driver_prepare(const Call* calls, uint64_t count, cudaStream_t stream) {
    if (std::string_view(calls->op) != "append_kv" ||
        std::string_view(calls->src.dtype) != "bf16") {
        return "only append_kv from bf16 is driven";
    }
    delete current;
    current = new Layers(calls, count, stream);
    cudaDeviceSynchronize();
    return message(cudaGetLastError());
}

const char* driver_launch() { return message(current->launch()); }
