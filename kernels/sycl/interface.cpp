// The C interface that src/backend/sycl/interface.rs binds. No exception crosses it: each function
// that can fail returns null, or a message that lasts until the thread's next call.
#include <algorithm>
#include <cstdio>
#include <deque>
#include <mutex>
#include <utility>

#include "kernel.hpp"

namespace kvrope {

// Keeps the first asynchronous error until somebody waits.
class PendingError {
  public:
    void keep(const sycl::exception_list& errors) {
        const std::lock_guard lock(mutex);
        if (!first && errors.size() > 0) first = *errors.begin();
    }

    void rethrow() {
        const std::lock_guard lock(mutex);
        if (first) std::rethrow_exception(std::exchange(first, nullptr));
    }

  private:
    std::mutex mutex;
    std::exception_ptr first;
};

// Keeps a copy of each write's bytes until the device has taken them.
class Staging {
  public:
    void write(sycl::queue& queue, void* to, const u8* from, u64 len) {
        const std::lock_guard lock(mutex);
        while (!copies.empty() && has_finished(copies.front().done)) copies.pop_front();
        Copy& copy = copies.emplace_back(Copy{{from, from + len}, {}});
        copy.done = queue.memcpy(to, copy.bytes.data(), len);
    }

  private:
    struct Copy {
        std::vector<u8> bytes;
        sycl::event done;
    };

    static bool has_finished(const sycl::event& event) {
        return event.get_info<sycl::info::event::command_execution_status>() ==
               sycl::info::event_command_status::complete;
    }

    std::mutex mutex;
    std::deque<Copy> copies;
};

struct Queue {
    sycl::queue queue;
    // Null in an adopted queue, whose asynchronous errors are its owner's: asking for them would
    // end the process if the owner set no handler.
    std::shared_ptr<PendingError> pending;
    Staging staging = {};
    // The row fault's word, in the host's memory.
    u32* fault = nullptr;

    void wait() {
        if (!pending) return queue.wait();
        queue.wait_and_throw();
        pending->rethrow();
    }
};

struct Description {
    char name[256];
    char driver[256];
    u64 memory;
    u64 largest_buffer;
    u32 index;
    u32 vendor;
    u32 is_gpu;
    u32 shares_host_memory;
    // Whether it has device allocations and f16.
    u32 has_aspects;
    // The bitwise or of the sub-group sizes that both the device and the kernels have.
    u32 subgroups;
    u32 compute_units;
    u32 padding;
};

template <class Action>
static const char* guarded(Action action) noexcept {
    thread_local char message[4096];
    try {
        action();
        return nullptr;
    } catch (const std::exception& error) {
        std::snprintf(message, sizeof(message), "%s", error.what());
        return message;
    } catch (...) {
        return "an exception of an unknown type";
    }
}

static Description describe(const sycl::device& device) {
    namespace info = sycl::info::device;
    const auto all = sycl::device::get_devices();
    Description own = {};
    std::snprintf(own.name, sizeof(own.name), "%s", device.get_info<info::name>().c_str());
    std::snprintf(own.driver, sizeof(own.driver), "%s %s",
                  device.get_platform().get_info<sycl::info::platform::name>().c_str(),
                  device.get_info<info::driver_version>().c_str());
    own.memory = device.get_info<info::global_mem_size>();
    own.largest_buffer = device.get_info<info::max_mem_alloc_size>();
    own.index = std::find(all.begin(), all.end(), device) - all.begin();
    own.vendor = device.get_info<info::vendor_id>();
    own.compute_units = device.get_info<info::max_compute_units>();
    own.is_gpu = device.is_gpu();
    // Its successor, an aspect of USM, doesn't tell a card from integrated graphics.
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
    own.shares_host_memory = device.get_info<info::host_unified_memory>();
#pragma clang diagnostic pop
    own.has_aspects =
        device.has(sycl::aspect::usm_device_allocations) && device.has(sycl::aspect::fp16);
    for (const size_t size : device.get_info<info::sub_group_sizes>()) {
        if ((size & (size - 1)) == 0) own.subgroups |= size & SUBGROUPS;
    }
    return own;
}

#define KV_EXPORT extern "C" __attribute__((visibility("default")))

KV_EXPORT const char* kvrope_count_devices(u32* count) {
    return guarded([&] { *count = sycl::device::get_devices().size(); });
}

KV_EXPORT const char* kvrope_describe(u32 index, Description* description) {
    return guarded([&] { *description = describe(sycl::device::get_devices().at(index)); });
}

KV_EXPORT const char* kvrope_open(u32 index, Description* description, Queue** opened) {
    return guarded([&] {
        const sycl::device device = sycl::device::get_devices().at(index);
        const auto pending = std::make_shared<PendingError>();
        const auto handler = [pending](sycl::exception_list errors) { pending->keep(errors); };
        *description = describe(device);
        *opened =
            new Queue{sycl::queue(device, handler, sycl::property::queue::in_order()), pending};
    });
}

KV_EXPORT const char* kvrope_adopt(const sycl::queue* queue, Description* description,
                                   Queue** opened) {
    return guarded([&] {
        if (!queue || !queue->is_in_order())
            throw std::invalid_argument("only an in-order queue can be adopted");
        *description = describe(queue->get_device());
        *opened = new Queue{*queue, nullptr};
    });
}

KV_EXPORT void kvrope_close(Queue* own) {
    guarded([&] {
        own->queue.wait();
        sycl::free(own->fault, own->queue);
    });
    delete own;
}

KV_EXPORT const char* kvrope_allocate_fault(Queue* own, u32** word) {
    return guarded([&] {
        *word = own->fault = sycl::malloc_host<u32>(1, own->queue);
        if (!own->fault) throw std::runtime_error("the device can't share memory with the host");
        *own->fault = 0;
    });
}

KV_EXPORT sycl::queue* kvrope_queue(Queue* own) { return &own->queue; }

KV_EXPORT const char* kvrope_admit(Queue* own, const sycl::queue* lent) {
    return guarded([&] {
        if (!lent || !lent->is_in_order() || lent->get_context() != own->queue.get_context() ||
            lent->get_device() != own->queue.get_device())
            throw std::invalid_argument(
                "only an in-order queue of the same device and context can be borrowed");
    });
}

// Here and in `kvrope_launch`, a null `lent` means the own queue.
KV_EXPORT const char* kvrope_wait(Queue* own, sycl::queue* lent) {
    return guarded([&] { lent ? lent->wait() : own->wait(); });
}

// Gives null when memory has run out.
KV_EXPORT const char* kvrope_allocate(Queue* own, u64 len, void** memory) {
    return guarded([&] {
        *memory = sycl::aligned_alloc_device(alignof(Words<4>), len, own->queue);
        // One `memset` past 4 GB is known to hang on Arc.
        constexpr u64 PART = 1 << 30;
        for (u64 done = 0; *memory && done < len; done += PART) {
            own->queue.memset(static_cast<u8*>(*memory) + done, 0, std::min(PART, len - done));
        }
    });
}

// SYCL can't free in the queue's order, so this waits. An error stays for the next `kvrope_wait`.
KV_EXPORT void kvrope_free(Queue* own, void* memory) {
    guarded([&] {
        own->queue.wait();
        sycl::free(memory, own->queue);
    });
}

KV_EXPORT const char* kvrope_copy(Queue* own, void* to, const void* from, u64 len) {
    return guarded([&] { own->queue.memcpy(to, from, len); });
}

KV_EXPORT const char* kvrope_stage(Queue* own, void* to, const u8* from, u64 len) {
    return guarded([&] { own->staging.write(own->queue, to, from, len); });
}

KV_EXPORT const char* kvrope_load(Queue* own, const Variant* variant, Kernel** kernel) {
    return guarded([&] { *kernel = load(own->queue, *variant).release(); });
}

KV_EXPORT void kvrope_unload(Kernel* kernel) { delete kernel; }

KV_EXPORT const char* kvrope_launch(Queue* own, sycl::queue* lent, const Kernel* kernel,
                                    const void* args, u32 groups) {
    return guarded([&] { kernel->launch(lent ? *lent : own->queue, args, groups); });
}

}  // namespace kvrope
