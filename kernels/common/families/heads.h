// The heads family: rope, its fusions, shift and read_kv, on aligned heads, in registers.
//
//   row?  ->  load  ->  unmix?  ->  norm?  ->  rotate?  ->  Hadamard?  ->  scale?  ->  store
#pragma once

#include "access/scales.h"
#include "families/norm.h"
#include "families/rotate.h"

namespace kvrope {

// One thread's way through a lane.
template <int LANE, int V, int N, class Specs>
class Chunks : Seat<V, N, Specs> {
    using Base = Seat<V, N, Specs>;
    using Base::head, Base::heads_on, Base::column, Base::ragged, Base::rotates, Base::rotated_bits;
    using Base::lane, Base::spec, Base::member, Base::first_head, Base::halved, Base::parts,
        Base::team_size;

  public:
    KV_INLINE Chunks(const Thread& thread, Specs specs, const HeadsArgs& args, Stored (&source)[N],
                     float (&x)[N][V])
        : Base{specs, 0, 0},
          thread(thread),
          args(args),
          own(args.lanes[LANE]),
          source(source),
          x(x) {}

    KV_INLINE void run(Place place) {
        const u32 number = (place.group - own.first_group) * lane.busy_threads + thread.index();
        const Token token = token_of(args, own, place.tile, number, team_size(), lane.abreast);
        member = token.member;
        const bool busy = token.live && thread.index() < lane.busy_threads;
        first_head = token.team * (N / parts());
        const Indexed at = indexed(args, lane.gathers, token);
        const Token in_src = lane.gathers ? at.in_row : token;
        const Token in_cache = lane.scatters ? at.in_row : token;

        // All that needs no input comes before the wait for the previous kernel.
        bool live[N];
        u64 src[N], out[N], cache[N];
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            live[n] = busy && head(n) < own.heads;
            src[n] = address_of(own.src, in_src, first_head) + readable(n, own.src.head) +
                     offset_in<SRC>(lane.src, lane.src_word != 1, own.src, n);
            out[n] = output_address<OUT>(lane.out, own.out, token, n);
            cache[n] = output_address<CACHE>(lane.cache, own.cache, in_cache, n);
        }
        const bool has_positions = lane.partner != UNROTATED || lane.style & BOOSTS;
        const u64 position_address = address_of(args.positions, token);
        const u64 row_address = address_of(args.rows, at.entry);
        Step steps[V] = {};
        KV_IF (lane.partner != UNROTATED && (spec.cos_sin == ABSENT || spec.sections))
            load_steps(seat(), args, steps);
        // In a model, the layer's weights have pushed these out of the cache since their last use.
        // That shows only in small calls. Few threads ask, since requests for one line queue up.
        if (N < 4 && busy && token.team == 0) {
            if (has_positions) prefetch(position_address);
            if (lane.gathers || lane.scatters) prefetch(row_address);
            if (lane.weight != ABSENT) prefetch(own.weight + dense_offset(lane.weight, 0));
            KV_IF (is_static(lane.codings[CACHE])) prefetch(scale_address<CACHE>(token, 0, 0));
        }
        thread.await_inputs();

        // What decides the loads comes before them, and all else after. With one chunk, the angles
        // take longest, so their position goes first too.
        i64 row = busy && lane.gathers ? load_row(spec.rows, row_address) : -1;
        i32 positions[4] = {};
        const bool positions_first = spec.shifts || (N == 1 && has_positions);
        if (busy && positions_first)
            load_positions(args, position_address, spec.sections, positions);
        const bool found = !lane.gathers || check_row(row, own.rows, args.fault);
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            if (spec.shifts) live[n] = live[n] && positions[0] != 0;
            if (lane.gathers) src[n] += row_offset(own.rows, row);
            // Not a conditional expression: choosing between structs here hangs NVRTC 13.0.
            if (live[0] && found) source[n] = load_source(src[n], n);
        }
        u32 src_scales[N] = {}, out_scales[N] = {}, cache_scales[N] = {};
        KV_IF (lane.codings[SRC].scales != ABSENT) {
            if (live[0] && found) load_scales<SRC>(in_src, lane.gathers ? row : 0, src_scales);
        }
        KV_IF (is_static(lane.codings[OUT])) load_scales<OUT>(token, 0, out_scales);
        KV_IF (is_static(lane.codings[CACHE])) load_scales<CACHE>(token, 0, cache_scales);
        Stored weights[2] = {}, biases[2] = {};
        KV_IF (lane.weight != ABSENT) load_columns(lane.weight, own.weight, weights);
        KV_IF (lane.bias != ABSENT) load_columns(lane.bias, extras().bias, biases);
        // Left to itself, the compiler starts on the angles before it has issued the loads above,
        // and waits for memory twice.
        thread.sync_subgroup();
        if (busy && !lane.gathers && lane.scatters) {
            row = row_of(args, spec.rows, spec.screens_rows, token, row_address);
        }
        if (busy && !positions_first && has_positions) {
            load_positions(args, position_address, spec.sections, positions);
        }
        Turn turns[V] = {};
        KV_IF (lane.partner != UNROTATED) find_turns(seat(), args, steps, positions, turns);

        KV_UNROLL
        for (int n = 0; n < N; n++) {
            const float scale = scale_from(lane.codings[SRC], src_scales[n], own.src.factor);
            decode(lane.src, source[n], column(n), scale, x[n]);
        }
        KV_IF (lane.unmixes != 0) mix();
        KV_IF (lane.norm && !(lane.style & NORMS_LATE)) apply_norm(weights, biases);
        KV_IF (lane.partner != UNROTATED) rotate(thread, seat(), turns, x);
        KV_IF ((lane.style & NORMS_LATE) != 0) apply_norm(weights, biases);
        KV_IF ((lane.style & BOOSTS) != 0) boost(boost_at(extras(), positions[0]));
        KV_IF (lane.mixes != 0) mix();

        KV_IF (lane.out.dtype != ABSENT) {
            KV_IF (lane.codings[OUT].group != 0) fit_scales<OUT>(token, 0, live, found, out_scales);
            write<OUT>(lane.out, own.out, out, live, found, out_scales);
        }
        KV_IF (lane.cache.dtype != ABSENT) {
            // The first output may still be pooling its blocks in shared memory.
            if (lane.out.team) thread.sync_group();
            if (!lane.scatters) row = 0;
            const bool in_range = check_row(row, own.rows, args.fault);
            KV_UNROLL
            for (int n = 0; n < N; n++) {
                cache[n] += row_offset(own.rows, row);
                live[n] = live[n] && in_range;
            }
            KV_IF (lane.codings[CACHE].group != 0)
                fit_scales<CACHE>(in_cache, row, live, true, cache_scales);
            write<CACHE>(lane.cache, own.cache, cache, live, true, cache_scales);
        }
    }

  private:
    KV_INLINE Base seat() const { return *this; }
    KV_INLINE const LaneExtras& extras() const { return args.extras.lanes[LANE]; }

    // The bytes from the thread's first head to that of chunk `n`. A chunk past the last head reads
    // the first again, so that all loads share one branch.
    KV_INLINE u64 readable(int n, u64 stride) const {
        return head(n) < own.heads ? heads_on(n) * stride : 0;
    }

    KV_INLINE u64 dense_offset(DType dtype, int n) const {
        return column_offset(dtype, column(n), block_bytes(dtype));
    }

    template <int SIDE>
    KV_INLINE u64 offset_in(DType dtype, bool dense, const OperandArgs& operand, int n) const {
        const u32 run = lane.codings[SIDE].run;
        return dense && run == 1 ? dense_offset(dtype, n)
                                 : column_offset(dtype, column(n), operand.element, run);
    }

    template <int SIDE>
    KV_INLINE u64 element_stride(DType dtype, const OperandArgs& operand) const {
        return lane.codings[SIDE].run == 1 ? operand.element : block_bytes(dtype);
    }

    template <int SIDE>
    KV_INLINE u64 output_address(Output output, const OperandArgs& operand, const Token& token,
                                 int n) const {
        return address_of(operand, token, first_head) + heads_on(n) * operand.head +
               offset_in<SIDE>(output.dtype, output.dense, operand, n);
    }

    KV_INLINE Stored load_source(u64 address, int n) const {
        KV_IF (lane.src_word == 4) return load_by_words<V>(lane.src, address);
        KV_IF (lane.src_word == 1)
            return load_by_elements<V>(lane.src, address, element_stride<SRC>(lane.src, own.src));
        return load<V>(lane.src, address, column(n));
    }

    // Loads what all heads share. Where a thread holds both halves, it has two sets of columns.
    KV_INLINE void load_columns(DType dtype, u64 address, Stored (&columns)[2]) const {
        columns[0] = load<V>(dtype, address + dense_offset(dtype, 0), 0);
        columns[1] = load<V>(dtype, address + dense_offset(dtype, halved()), 0);
    }

    // The scale of chunk `n`, were that in the thread's first head.
    template <int SIDE>
    KV_INLINE u64 scale_address(const Token& token, i64 row, int n) const {
        const Coding coding = lane.codings[SIDE];
        const ScalesArgs& scales = extras().scales[SIDE];
        return first_scale(coding, scales, token, own.rows, row) +
               scale_offset(coding, scales, first_head, column(n));
    }

    template <int SIDE>
    KV_INLINE void load_scales(const Token& token, i64 row, u32 (&bits)[N]) const {
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            const u64 address =
                scale_address<SIDE>(token, row, n) + readable(n, extras().scales[SIDE].head);
            bits[n] = load_scale(lane.codings[SIDE], address);
        }
    }

    // Computes the dynamic scale of each chunk's group, which the group's first thread stores.
    template <int SIDE>
    KV_INLINE void fit_scales(const Token& token, i64 row, const bool (&live)[N], bool found,
                              u32 (&bits)[N]) const {
        const Coding coding = lane.codings[SIDE];
        // The parts of a head share a scale only if its group is the whole head.
        const u32 sharers = coding.group == lane.head_size ? parts() : 1;
        const u32 size = coding.group / (sharers * V), place = member % size;
        float peaks[N];
        KV_UNROLL
        for (int n = 0; n < N; n++) peaks[n] = peak_of(coding, x[n]);
        team_fold(thread, HEADS_THREADS, peaks, sharers, thread.index() - place, size, Peak{});
        const ScalesArgs& scales = extras().scales[SIDE];
        const u64 first = scale_address<SIDE>(token, row, 0);
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            bits[n] = found ? scale_for(coding, scales, peaks[n]) : 0;
            const u32 groups_on = column(n) / coding.group - column(0) / coding.group;
            const u64 address = first + heads_on(n) * scales.head + groups_on * scales.group;
            if (live[n] && place == 0 && n % sharers == 0) store_scale(coding, address, bits[n]);
        }
    }

    KV_INLINE void apply_norm(const Stored (&weights)[2], const Stored (&biases)[2]) {
        normalise(thread, seat(), own.eps, args.extras.lanes[LANE].weight_offset, weights, biases,
                  x);
    }

    KV_INLINE void boost(float factor) {
        KV_UNROLL
        for (int i = 0; i < N * V; i++) x[i / V][i % V] *= factor;
    }

    KV_INLINE void mix() {
        const bool spans_halves = halved() && lane.hadamard == lane.head_size;
        const u32 run = spans_halves ? lane.hadamard / 2 : lane.hadamard;
        hadamard(thread, HEADS_THREADS, x, run, hadamard_scale(lane.hadamard));
        KV_UNROLL
        for (int n = 1; n < N; n += 2) {
            KV_UNROLL
            for (int i = 0; i < V; i++) {
                if (spans_halves) butterfly(x[n - 1][i], x[n][i]);
            }
        }
    }

    // A token whose source wasn't `found` writes zero bytes, which not every codec makes of zeros.
    template <int SIDE>
    KV_INLINE void write(Output output, const OperandArgs& operand, const u64 (&address)[N],
                         const bool (&live)[N], bool found, const u32 (&scales)[N]) const {
        const Coding coding = lane.codings[SIDE];
        Stored stored[N] = {};
        // Blocks are encoded and stored by whole sub-groups, so no thread may leave early.
        const bool blocks = is_block(output.dtype);
        const u64 stride = element_stride<SIDE>(output.dtype, operand);
        if (!found && !blocks) {
            return store<V>(thread, HEADS_THREADS, output, stride, stored, address, live);
        }
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            KV_IF (is_scaled(lane.codings[SIDE])) {
                const float scale = scale_from(coding, scales[n], operand.factor);
                stored[n] = encode_scaled(thread, output.dtype, coding, x[n], scale);
            } else {
                stored[n] = encode(thread, output.dtype, x[n], operand.factor);
            }
            KV_UNROLL
            for (int i = 0; i < V; i++) {
                u32& word = stored[n].word[i];
                if (output.keeps_bits && ragged()) {
                    const u32 rotated = rotated_bits(output.dtype, i);
                    word = (word & rotated) | (source[n].word[i] & ~rotated);
                } else if (output.keeps_bits && !rotates(0)) {
                    word = source[n].word[i];
                }
                if (!found && blocks) word = 0;
            }
        }
        store<V>(thread, HEADS_THREADS, output, stride, stored, address, live);
    }

    const Thread& thread;
    const HeadsArgs& args;
    const LaneArgs& own;
    Stored (&source)[N];
    float (&x)[N][V];
};

// Runs lane `LANE` if it is this group's. `V` and `N` are that lane's width and chunks.
template <int LANE, int V, int N, class Specs>
KV_INLINE void heads(const Thread& thread, Specs specs, const HeadsArgs& args) {
    const Place place = place_of(thread, args);
    if (!runs_lane<LANE>(specs, args, place)) return;
    Stored source[N] = {};
    float x[N][V];
    Chunks<LANE, V, N, Specs>(thread, specs, args, source, x).run(place);
}

}  // namespace kvrope
