// Runs llama.cpp with and without kvrope, and compares the logits. It uses the patched CUDA back
// end if there is a GPU, and else hooks the CPU's.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "llama-cpp.h"
#include "relative-error.h"
#include "scenarios.h"
#include "session.h"

namespace {

const char* const USAGE =
    "usage: kvrope-compare [--any-report] [--split-tensors] [--gpu-layers N] [--part I N]\n"
    "                      FOLDER|MODEL.gguf...\n"
    "A folder holds the tiny models of models.py. A model of your own gets three scenarios.\n"
    "With --part, only every Nth scenario runs, from number I on.\n";

// Squared error over squared size. A wrong angle or slot gives 0.01 and more in a tiny model. A
// deep one with quantised weights amplifies a rounding, as it does between ggml's own kernels.
constexpr double TINY_TOLERANCE = 1e-3, DEEP_TOLERANCE = 2e-2;

int preparations = 0;

struct Options {
    llama_model_params model = llama_model_default_params();
    bool checks_report = true;
    bool has_gpu = false;
};

struct Outcome {
    std::vector<float> logits;
    int late_preparations;
};

Outcome run(llama_model* model, llama_adapter_lora* adapter, const Setup& setup, bool uses_kvrope) {
    setenv("GGML_KVROPE", uses_kvrope ? "1" : "0", true);
    cpu_host::trouble = setup.trouble.value_or(Trouble());
    // The CPU has no other back end to fall back on.
    cpu_host::trouble.lacks_quantised_attention &= uses_kvrope;
    const llama_context_ptr context(llama_init_from_model(model, setup.context));
    GGML_ASSERT(context);
    float strength = 1;
    if (adapter) GGML_ASSERT(llama_set_adapters_lora(context.get(), &adapter, 1, &strength) == 0);

    Session session(model, context.get());
    session.tokens(2);
    const int at_warm_up = preparations;
    session.tokens(35);
    if (setup.depth) session.tokens(setup.depth);
    if (setup.has_image) session.image(3, 5);
    // Enough steps for ggml to capture a CUDA graph and replay it, before a shift and after.
    for (int step = 0; step < 12; step++) {
        if (setup.shifts && step == 6) session.drop_oldest(9);
        session.tokens(1);
    }
    session.tokens(setup.last_step);
    return {session.logits, preparations - at_warm_up};
}

Setup setup_of(const Scenario& scenario) {
    Setup setup = {llama_context_default_params()};
    setup.context.n_threads = setup.context.n_threads_batch = 1;
    setup.context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    for (const Change& change : scenario.changes) change(setup);
    setup.context.n_ctx = setup.context.n_batch = (256 + setup.depth) * setup.context.n_seq_max;
    setup.context.n_ubatch = setup.depth ? 512 : std::max(32, setup.last_step);
    return setup;
}

// A scenario without a report is of a deep model, whose layers must all be taken.
bool passes(const Scenario& scenario, const std::string& folder, const Options& options) {
    const Setup setup = setup_of(scenario);
    const auto path = [&](const std::string& name) { return folder + name + ".gguf"; };
    const llama_model_ptr model(
        llama_model_load_from_file(path(scenario.model).c_str(), options.model));
    if (!model) return false;
    llama_adapter_lora* adapter = nullptr;
    if (!setup.adapter.empty()) {
        adapter = llama_adapter_lora_init(model.get(), path(setup.adapter).c_str());
        if (!adapter) return false;
    }

    const Outcome stock = run(model.get(), adapter, setup, false);
    const bool was_off = kvrope::llama::latest_report().rfind("switched off", 0) == 0;
    const Outcome ours = run(model.get(), adapter, setup, true);
    const std::string report = kvrope::llama::latest_report();
    const double error = kvrope::relative_error(ours.logits, stock.logits);

    const bool is_deep = scenario.writes.empty();
    const bool is_expected =
        is_deep ? report.rfind("took", 0) == 0 && report.find("left") == report.npos
                : report == scenario.report();
    const std::string fault =
        !(error < (is_deep ? DEEP_TOLERANCE : TINY_TOLERANCE)) ? "the logits differ"
        : !was_off                                             ? "the switch did nothing"
        : ours.late_preparations                               ? "it compiled after warming up"
        : options.checks_report && !is_expected                ? "expected: " + scenario.report()
                                                               : "";
    std::printf("%-4s %-12s %-34s %7.1e  %s\n", fault.empty() ? "ok" : "FAIL",
                scenario.model.c_str(), scenario.name.c_str(), error, report.c_str());
    if (!fault.empty()) std::printf("     %s\n", fault.c_str());
    std::fflush(stdout);
    return fault.empty();
}

}  // namespace

// Stands in front of the library's, to count the calls that can compile.
kvrope_status kvrope_prepare(const kvrope_device* device, const kvrope_op* op,
                             kvrope_prepared** prepared) {
    preparations++;
    const auto next = reinterpret_cast<decltype(&kvrope_prepare)>(dlsym(RTLD_NEXT, __func__));
    return next(device, op, prepared);
}

int main(int argc, char** argv) {
    llama_log_set(
        [](ggml_log_level level, const char* text, void*) {
            if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
        },
        nullptr);
    llama_backend_init();
    Options options;
    options.has_gpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
    if (!options.has_gpu) cpu_host::install();

    int passed = 0, failed = 0, part = 0, parts = 1;
    const auto run_all = [&](const std::vector<Scenario>& all, const std::string& folder) {
        for (size_t i = part; i < all.size(); i += parts) {
            if (options.has_gpu && setup_of(all[i]).trouble) continue;
            (passes(all[i], folder, options) ? passed : failed)++;
        }
    };
    for (int i = 1; i < argc; i++) {
        const std::string argument = argv[i];
        if (argument == "--any-report") {
            options.checks_report = false;
        } else if (argument == "--split-tensors") {
            options.model.split_mode = LLAMA_SPLIT_MODE_TENSOR;
        } else if (argument == "--gpu-layers" && i + 1 < argc) {
            options.model.n_gpu_layers = std::atoi(argv[++i]);
        } else if (argument == "--part" && i + 2 < argc) {
            part = std::atoi(argv[++i]);
            parts = std::max(1, std::atoi(argv[++i]));
        } else if (const size_t end = argument.rfind(".gguf"); end != argument.npos) {
            run_all(scenarios_for_own(argument.substr(0, end)), "");
        } else {
            run_all(scenarios(), argument + "/");
        }
    }
    if (passed + failed == 0) std::fputs(USAGE, stderr);
    std::printf("%d passed, %d failed\n", passed, failed);
    // Had the count of preparations never moved, its check would have been of nothing.
    return failed || !preparations;
}
