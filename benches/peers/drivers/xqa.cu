// FlashInfer's XQA for Hopper, from bf16 queries and a paged fp8 cache. It throws if it can't
// launch.

#include "kvrope.h"
#include "mha.h"

namespace {

template <typename T>
T* data(const kvrope_tensor* view) {
    return static_cast<T*>(const_cast<void*>(view->data));
}

}  // namespace

extern "C" void driver_attend(const kvrope_op& op, int multiprocessors, uint32_t* semaphores,
                              void* scratch, cudaStream_t stream) {
    const uint64_t *shape = op.k_cache->shape, *strides = op.k_cache->strides;
    launchHopperF8MHAFlashInfer(multiprocessors, shape[2], /*slidingWinSize=*/0, /*qScale=*/1,
                                nullptr, data<OutputHead>(op.out), data<InputHead>(op.q),
                                /*attentionSinks=*/nullptr, data<GMemCacheHead>(op.k_cache),
                                data<GMemCacheHead>(op.v_cache), data<KVCachePageIndex>(op.pages),
                                op.pages->shape[1] * shape[1], data<uint32_t>(op.lengths),
                                op.q->shape[0], /*kvCacheScale=*/1, nullptr, semaphores, scratch,
                                /*enable_pdl=*/true, strides[0], strides[1], strides[2], stream);
}
