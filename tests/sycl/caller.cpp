// An engine's own SYCL code, which the tests compile and load.
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <sycl/sycl.hpp>
#include <thread>

static std::atomic<int> errors_handled;

extern "C" {

sycl::queue* new_queue(bool in_order) {
    const auto handler = [](sycl::exception_list errors) { errors_handled += errors.size(); };
    return in_order ? new sycl::queue(handler, sycl::property::queue::in_order())
                    : new sycl::queue(handler);
}

void delete_queue(sycl::queue* queue) { delete queue; }

float* allocate(sycl::queue* queue, size_t len) { return sycl::malloc_device<float>(len, *queue); }

void release(sycl::queue* queue, float* memory) {
    queue->wait();
    sycl::free(memory, *queue);
}

// Writes 0, 1, 2 and so on, so late that work out of the queue's order would miss it.
void count_late(sycl::queue* queue, float* memory, size_t len) {
    queue->submit([](sycl::handler& handler) {
        handler.host_task([] { std::this_thread::sleep_for(std::chrono::milliseconds(200)); });
    });
    queue->parallel_for(len, [=](size_t index) { memory[index] = index; });
}

void download(sycl::queue* queue, const float* memory, float* host, size_t len) {
    queue->copy(memory, host, len).wait();
}

void fail_later(sycl::queue* queue) {
    queue->submit([](sycl::handler& handler) {
        handler.host_task([] { throw std::runtime_error("the engine's task failed"); });
    });
}

int take_errors(sycl::queue* queue) {
    queue->wait_and_throw();
    return errors_handled.exchange(0);
}

// While a queue is being recorded into a graph, SYCL throws at anyone who waits for it.
void while_recording(sycl::queue* queue, void (*body)(void*), void* context) {
    sycl::ext::oneapi::experimental::command_graph graph(*queue);
    graph.begin_recording(*queue);
    body(context);
    graph.end_recording();
}
}
