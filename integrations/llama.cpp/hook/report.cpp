#include "report.h"

#include <map>
#include <mutex>
#include <set>

#include "kvrope-llama.h"

namespace kvrope::llama {
namespace {

// One part of each layer.
class Tally {
  public:
    // By a tensor's name, so that a layer whose heads are split among GPUs counts once.
    void note(const char* name, const report::Outcome& outcome) {
        report::Outcome& known = outcomes_[name];
        if (known.reason.empty()) known = outcome;
    }

    bool is_empty() const { return outcomes_.empty(); }

    bool warns() const {
        return std::any_of(outcomes_.begin(), outcomes_.end(), [](const auto& layer) {
            return !layer.second.reason.empty() && layer.second.reason != report::SLOWER;
        });
    }

    std::string text() const {
        size_t taken = 0, nodes = 0;
        std::map<std::string, size_t> left;
        for (const auto& [name, outcome] : outcomes_) {
            (outcome.reason.empty() ? taken : left[outcome.reason])++;
            if (outcome.reason.empty()) nodes += outcome.nodes;
        }
        using std::to_string;
        std::string line =
            "took " + to_string(taken) + " of " + to_string(outcomes_.size()) + " layers";
        if (taken) line += ", in place of " + to_string(nodes) + " nodes";
        for (const auto& [reason, count] : left)
            line += "; left " + to_string(count) + ": " + reason;
        return line;
    }

  private:
    std::map<std::string, report::Outcome> outcomes_;
};

thread_local Tally writes, attentions;
thread_local std::set<const void*> caches_seen;
thread_local std::string latest;

void log_once(ggml_log_level level, const std::string& line) {
    static std::mutex mutex;
    static std::set<std::string> logged;
    latest = line;
    const std::lock_guard lock(mutex);
    if (logged.insert(line).second) ggml_log_internal(level, "kvrope: %s\n", line.c_str());
}

}  // namespace

void report::write(const ggml_tensor* cache, const Outcome& outcome) {
    // The model's last piece ran elsewhere, and this is the next batch.
    if (caches_seen.count(cache->data)) end_of_model();
    caches_seen.insert(cache->data);
    writes.note(cache->name, outcome);
}

void report::attention(const ggml_tensor* node, const Outcome& outcome) {
    attentions.note(node->name, outcome);
}

void report::end_of_model() {
    if (writes.is_empty() && attentions.is_empty()) return;
    const std::string rest = attentions.is_empty() ? "" : "; attention: " + attentions.text();
    const bool warns = writes.warns() || attentions.warns();
    log_once(warns ? GGML_LOG_LEVEL_WARN : GGML_LOG_LEVEL_INFO, writes.text() + rest);
    writes = attentions = {};
    caches_seen.clear();
}

void report::switched_off() { log_once(GGML_LOG_LEVEL_INFO, "switched off by GGML_KVROPE=0"); }

void report::cannot_stand_in(const std::string& reason) {
    log_once(GGML_LOG_LEVEL_WARN, "attention over these cache types runs on the CPU: " + reason);
}

std::string latest_report() { return latest; }

}  // namespace kvrope::llama
