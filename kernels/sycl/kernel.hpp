// Picks the template instance that serves a spec, compiles it for a device, and launches it.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <vector>

#include "families.hpp"

// The sub-group sizes to build for. A build for one kind of GPU needs only one.
#ifndef KV_SUBGROUPS
#define KV_SUBGROUPS (8 | 16 | 32)
#endif

namespace kvrope {

constexpr u32 SUBGROUPS = KV_SUBGROUPS;

// The host's side is src/backend/sycl/interface.rs.
struct Variant {
    const char* family;
    const void* spec;
    u32 subgroup;
    u32 shared_bytes;
};

// Where a driver compiles SPIR-V, the spec is a specialisation constant, and every branch on it
// folds away. Other targets are compiled before the spec is known. They read it from the kernel's
// arguments, since SYCL would emulate the constant with a buffer and load the code again for each.
#if defined(__SPIR__) && !__is_target_arch(spir64_gen) && !__is_target_arch(spir64_x86_64)
constexpr bool SPECIALISES = true;
#else
constexpr bool SPECIALISES = false;
#endif

// Instances that a target can't run are left empty, which shortens the build. The host runs none,
// and NVIDIA's GPUs list no other size than 32.
template <u32 SUBGROUP>
#ifdef __SYCL_DEVICE_ONLY__
constexpr bool TARGET_HAS = SUBGROUP == 32 || !__is_target_arch(nvptx64);
#else
constexpr bool TARGET_HAS = false;
#endif

template <class Spec>
inline constexpr sycl::specialization_id<Spec> SPEC;

// A spec in half its bytes, since Intel's GPUs take only 2,048 bytes of arguments.
template <class Spec>
struct Packed {
    static constexpr size_t WORDS = sizeof(Spec) / 4;
    std::array<u16, WORDS> halves;

    explicit Packed(const Spec& spec) {
        std::copy_n(sycl::bit_cast<std::array<u32, WORDS>>(spec).begin(), WORDS, halves.begin());
    }

    KV_INLINE Spec whole() const {
        std::array<u32, WORDS> words;
        KV_UNROLL
        for (size_t word = 0; word < WORDS; word++) words[word] = halves[word];
        return sycl::bit_cast<Spec>(words);
    }
};

template <class Family, u32 SUBGROUP>
struct Entry {
    using Spec = typename Family::Spec;

    typename Family::Args args;
    Packed<Spec> spec;
    sycl::local_accessor<Words<4>> memory;

    [[sycl::reqd_work_group_size(Family::THREADS), sycl::reqd_sub_group_size(SUBGROUP)]] void
    operator()(sycl::nd_item<1> item, sycl::kernel_handler handler) const {
        const Thread thread(item, SUBGROUP, memory[0].word);
        if constexpr (!TARGET_HAS<SUBGROUP>) {
            return;
        } else if constexpr (SPECIALISES) {
            Family::run(thread, handler.get_specialization_constant<SPEC<Spec>>(), args);
        } else {
            Family::run(thread, spec.whole(), args);
        }
    }
};

class Kernel {
  public:
    virtual ~Kernel() = default;
    virtual void launch(sycl::queue& queue, const void* args, u32 groups) const = 0;
};

template <class Family, u32 SUBGROUP>
class Instance : public Kernel {
    using Spec = typename Family::Spec;
    using Args = typename Family::Args;
    using Own = Entry<Family, SUBGROUP>;
    static_assert(sizeof(Own) <= 2048);
    using State = sycl::bundle_state;

  public:
    Instance(const sycl::queue& queue, const Spec& spec, u32 shared_bytes)
        : spec(spec),
          shared_words((SHUFFLE_WORDS * 4 + shared_bytes) / sizeof(Words<4>) + 1),
          bundle(compile(queue.get_context(), {queue.get_device()})) {}

    void launch(sycl::queue& queue, const void* args, u32 groups) const override {
        const sycl::nd_range<1> range(size_t(groups) * Family::THREADS, Family::THREADS);
        queue.submit([&](sycl::handler& handler) {
            const Own entry = {
                *static_cast<const Args*>(args), Packed(spec), {shared_words, handler}};
            handler.use_kernel_bundle(bundle);
            handler.parallel_for(range, entry);
        });
    }

  private:
    auto compile(const sycl::context& context, const std::vector<sycl::device>& device) const {
        const std::vector id = {sycl::get_kernel_id<Own>()};
        if (!sycl::has_kernel_bundle<State::input>(context, device, id)) {
            return sycl::get_kernel_bundle<State::executable>(context, device, id);
        }
        auto source = sycl::get_kernel_bundle<State::input>(context, device, id);
        if (source.template has_specialization_constant<SPEC<Spec>>()) {
            source.template set_specialization_constant<SPEC<Spec>>(spec);
        }
        return sycl::build(source);
    }

    Spec spec;
    size_t shared_words;
    sycl::kernel_bundle<State::executable> bundle;
};

// Stands for a family that this build leaves out.
struct LeftOut;

// With KV_EVERY_CHUNK_COUNT, the CPU device can run what CUDA does: 1 or 4 chunks a thread, in
// sub-groups of 32. Nothing else executes those kernels without a GPU.
template <u32 SUBGROUP, class Family>
#ifdef KV_EVERY_CHUNK_COUNT
using AsOnCuda = std::conditional_t<SUBGROUP == 32, Family, LeftOut>;
#else
using AsOnCuda = LeftOut;
#endif

// The first of these families that serves the variant.
template <u32 SUBGROUP, class Family, class... Others>
std::unique_ptr<Kernel> first_of(const sycl::queue& queue, const Variant& variant) {
    if constexpr (!std::is_same_v<Family, LeftOut>) {
        const auto& spec = *static_cast<const typename Family::Spec*>(variant.spec);
        if (Family::serves(spec)) {
            return std::make_unique<Instance<Family, SUBGROUP>>(queue, spec, variant.shared_bytes);
        }
    }
    if constexpr (sizeof...(Others) > 0) return first_of<SUBGROUP, Others...>(queue, variant);
    throw std::invalid_argument("no template instance serves this kernel");
}

template <u32 SUBGROUP>
std::unique_ptr<Kernel> load_family(const sycl::queue& queue, const Variant& variant) {
    const std::string_view family = variant.family;
    if (family == "heads") {
        return first_of<SUBGROUP, Lanes<1, HeadsLane<2>>, Lanes<3, HeadsLane<2>>,
                        AsOnCuda<SUBGROUP, Lanes<3, ShortHeadsLane>>,
                        AsOnCuda<SUBGROUP, Lanes<3, HeadsLane<4>>>>(queue, variant);
    }
    if (family == "strided") {
        return first_of<SUBGROUP, Lanes<1, StridedLane>, Lanes<3, StridedLane>>(queue, variant);
    }
    if (family == "portable_attention") return first_of<SUBGROUP, Attention<false>>(queue, variant);
    if (family == "merge_attention") return first_of<SUBGROUP, Attention<true>>(queue, variant);
    if (family == "transpose") {
        return first_of<SUBGROUP, Transpose<4>, Transpose<1>>(queue, variant);
    }
    return first_of<SUBGROUP, Copy<4, 2, false>, Copy<8, 2, false>, Copy<1, 4, true>,
                    Copy<8, 1, true>, Copy<2, 4, false>, Copy<1, 4, false>,
                    AsOnCuda<SUBGROUP, Copy<4, 1, false>>, AsOnCuda<SUBGROUP, Copy<8, 1, false>>,
                    AsOnCuda<SUBGROUP, Copy<4, 4, false>>, AsOnCuda<SUBGROUP, Copy<8, 4, false>>>(
        queue, variant);
}

template <u32 SUBGROUP = 8>
std::unique_ptr<Kernel> load(const sycl::queue& queue, const Variant& variant) {
    if constexpr ((SUBGROUPS & SUBGROUP) != 0) {
        if (variant.subgroup == SUBGROUP) return load_family<SUBGROUP>(queue, variant);
    }
    if constexpr (SUBGROUP < 32) return load<2 * SUBGROUP>(queue, variant);
    throw std::invalid_argument("no kernel was built for this sub-group size");
}

}  // namespace kvrope
