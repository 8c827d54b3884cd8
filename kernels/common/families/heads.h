// The heads family: rope, its fusions, shift and read_kv, on aligned heads, in registers.
//
//   locate  ->  wait for the kernel before  ->  load  ->  transform  ->  store
//
// A small call's time is one thread's chain of waits for memory. So all that needs no input comes
// before the wait, and every load is issued before the first is used.
#pragma once

#include "access/remedies.h"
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
        Addresses at;
        Inputs in = {};
        locate(place, at);
        prepare(at, in);
        thread.await_inputs();

        load_inputs(at, in);
        // Left to itself, the compiler starts on the angles before it has issued those loads, and
        // waits for memory twice.
        thread.sync_subgroup();
        load_late_indices(at, in);
        transform(at, in);
        store_outputs(at, in);
    }

  private:
    // Where the thread's chunks lie. An indexed operand's are those in row 0 until its row is
    // known.
    struct Addresses {
        Token token;
        Token in_src;
        Token in_cache;
        // Whether the thread has a token, and whether each of its chunks has a head.
        bool busy;
        bool live[N];
        u64 src[N];
        u64 out[N];
        u64 cache[N];
        u64 position;
        u64 row;
    };

    // What it loads beside the source.
    struct Inputs {
        Step steps[V];
        i32 positions[4];
        i64 row;
        // Whether the source's row exists.
        bool found;
        // The address of the token's exact copy, or 0.
        u64 copy;
        u32 scales[3][N];
        Stored weights[2];
        Stored biases[2];
    };

    KV_INLINE void locate(Place place, Addresses& at) {
        const u32 number = (place.group - own.first_group) * lane.busy_threads + thread.index();
        at.token = token_of(args, own, place.tile, number, team_size(), lane.abreast);
        at.busy = at.token.live && thread.index() < lane.busy_threads;
        member = at.token.member;
        first_head = at.token.team * (N / parts());
        const Indexed index = indexed(args, lane.gathers, at.token);
        at.in_src = lane.gathers ? index.in_row : at.token;
        at.in_cache = lane.scatters ? index.in_row : at.token;
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            at.live[n] = at.busy && head(n) < own.heads;
            at.src[n] = address_of(own.src, at.in_src, first_head) + readable(n, own.src.head) +
                        offset_in<SRC>(lane.src, lane.src_word != 1, own.src, n);
            at.out[n] = output_address<OUT>(lane.out, own.out, at.token, n);
            at.cache[n] = output_address<CACHE>(lane.cache, own.cache, at.in_cache, n);
        }
        at.position = address_of(args.positions, at.token);
        at.row = address_of(args.rows, index.entry);
    }

    // Loads the table of steps, which no kernel writes, and prefetches the other small inputs.
    KV_INLINE void prepare(const Addresses& at, Inputs& in) const {
        KV_IF (lane.partner != UNROTATED && (spec.cos_sin == ABSENT || spec.sections))
            load_steps(seat(), args, in.steps);
        // In a model, the layer's weights have pushed these out of the cache since their last use.
        // That shows only in small calls. Few threads ask, since requests for one line queue up.
        if (N < 4 && at.busy && at.token.team == 0) {
            if (has_positions()) prefetch(at.position);
            if (lane.gathers || lane.scatters) prefetch(at.row);
            if (lane.weight != ABSENT) prefetch(own.weight + dense_offset(lane.weight, 0));
            KV_IF (is_static(lane.codings[CACHE])) prefetch(scale_address<CACHE>(at.token, 0, 0));
        }
        KV_IF (N < 4 && (lane.style & BALANCES) != 0) {
            if (at.busy)
                prefetch(remedies().balance + 8 * (first_head * lane.head_size + column(0)));
        }
    }

    // First the indices that decide what is loaded, and then the source, scales and weights.
    KV_INLINE void load_inputs(Addresses& at, Inputs& in) const {
        in.row = at.busy && lane.gathers ? load_row(spec.rows, at.row) : -1;
        if (at.busy && positions_come_first())
            load_positions(args, at.position, spec.sections, in.positions);
        in.found = !lane.gathers || check_row(in.row, own.rows, args.fault);
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            if (spec.shifts) at.live[n] = at.live[n] && in.positions[0] != 0;
            if (lane.gathers) at.src[n] += row_offset(own.rows, in.row);
            // Not a conditional expression: choosing between structs here hangs NVRTC 13.0.
            if (at.live[0] && in.found) source[n] = load_source(at.src[n], n);
        }
        KV_IF (lane.codings[SRC].scales != ABSENT) {
            if (at.live[0] && in.found)
                load_scales<SRC>(at.in_src, lane.gathers ? in.row : 0, in.scales[SRC]);
        }
        KV_IF (is_static(lane.codings[OUT])) load_scales<OUT>(at.token, 0, in.scales[OUT]);
        KV_IF (is_static(lane.codings[CACHE])) load_scales<CACHE>(at.token, 0, in.scales[CACHE]);
        KV_IF (lane.weight != ABSENT) load_columns(lane.weight, own.weight, in.weights);
        KV_IF (lane.bias != ABSENT) load_columns(lane.bias, extras().bias, in.biases);
    }

    KV_INLINE void load_late_indices(const Addresses& at, Inputs& in) const {
        if (at.busy && !lane.gathers && lane.scatters)
            in.row = row_of(args, spec.rows, spec.screens_rows, at.token, at.row);
        if (at.busy && !positions_come_first() && has_positions())
            load_positions(args, at.position, spec.sections, in.positions);
        KV_IF ((lane.style & (READS_COPIES | WRITES_COPIES)) != 0) {
            const bool is_indexed = lane.gathers || lane.scatters;
            if (at.busy && (!is_indexed || u64(in.row) < own.rows.count)) {
                const u32 place = lane.gathers ? at.in_src.index : 0;
                in.copy = find_copy(Specs(*this), args, remedies(), at.token, u32(in.row), place);
            }
        }
    }

    // Decodes the source into `x`, and takes that through the stages.
    KV_INLINE void transform(const Addresses& at, const Inputs& in) {
        Angle angles[V] = {};
        KV_IF (lane.partner != UNROTATED) find_angles(seat(), args, in.steps, in.positions, angles);
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            const float scale = scale_from(lane.codings[SRC], in.scales[SRC][n], own.src.factor);
            decode(lane.src, source[n], column(n), scale, x[n]);
            KV_IF ((lane.style & READS_COPIES) != 0) {
                if (at.live[n] && in.copy != 0) load_copy(copy_address(in, n), x[n]);
            }
        }
        KV_IF (lane.hadamard_first != 0) apply_hadamard();
        KV_IF ((lane.style & UNBALANCES) != 0) balance(at, true);
        KV_IF (lane.norm && !(lane.style & NORMS_LATE)) apply_norm(in.weights, in.biases);
        KV_IF (lane.partner != UNROTATED) rotate(thread, seat(), angles, x);
        KV_IF ((lane.style & NORMS_LATE) != 0) apply_norm(in.weights, in.biases);
        KV_IF ((lane.style & SCALES_BY_POSITION) != 0)
            multiply(position_scale(extras(), in.positions[0]));
        KV_IF ((lane.style & BALANCES) != 0) balance(at, false);
        KV_IF (lane.hadamard_last != 0) apply_hadamard();
    }

    KV_INLINE void store_outputs(Addresses& at, Inputs& in) const {
        KV_IF ((lane.style & WRITES_COPIES) != 0) {
            KV_UNROLL
            for (int n = 0; n < N; n++) {
                if (at.live[n] && in.copy != 0) store_copy(copy_address(in, n), x[n]);
            }
        }
        KV_IF (lane.out.dtype != ABSENT) {
            KV_IF (lane.codings[OUT].group != 0)
                fit_scales<OUT>(at.token, 0, at.live, in.found, in.scales[OUT]);
            write<OUT>(lane.out, own.out, at.out, at.live, in.found, in.scales[OUT]);
        }
        KV_IF (lane.cache.dtype != ABSENT) {
            // The first output may still be pooling its blocks in shared memory.
            if (lane.out.team) thread.sync_group();
            const i64 row = lane.scatters ? in.row : 0;
            const bool in_range = check_row(row, own.rows, args.fault);
            KV_UNROLL
            for (int n = 0; n < N; n++) {
                at.cache[n] += row_offset(own.rows, row);
                at.live[n] = at.live[n] && in_range;
            }
            KV_IF (lane.codings[CACHE].group != 0)
                fit_scales<CACHE>(at.in_cache, row, at.live, true, in.scales[CACHE]);
            write<CACHE>(lane.cache, own.cache, at.cache, at.live, true, in.scales[CACHE]);
        }
    }

    KV_INLINE bool has_positions() const {
        return lane.partner != UNROTATED || lane.style & SCALES_BY_POSITION;
    }

    // A shift by 0 loads nothing. And with one chunk, the angles take longest.
    KV_INLINE bool positions_come_first() const {
        return spec.shifts || (N == 1 && has_positions());
    }

    KV_INLINE Base seat() const { return *this; }
    KV_INLINE const LaneExtras& extras() const { return args.extras.lanes[LANE]; }
    KV_INLINE const RemedyArgs& remedies() const { return extras().remedies; }

    KV_INLINE u64 copy_address(const Inputs& in, int n) const {
        return in.copy + copy_offset(remedies(), head(n), column(n));
    }

    // The bytes from the thread's first head to that of chunk `n`. A chunk past the last head reads
    // the first again, so that all loads share one branch.
    KV_INLINE u64 readable(int n, u64 stride) const {
        return head(n) < own.heads ? heads_on(n) * stride : 0;
    }

    KV_INLINE u64 dense_offset(DType dtype, int n) const {
        return column_offset(dtype, column(n), block_bytes(dtype));
    }

    template <int OPERAND>
    KV_INLINE u64 offset_in(DType dtype, bool dense, const OperandArgs& operand, int n) const {
        const u32 run = lane.codings[OPERAND].run;
        return dense && run == 1 ? dense_offset(dtype, n)
                                 : column_offset(dtype, column(n), operand.element, run);
    }

    template <int OPERAND>
    KV_INLINE u64 element_stride(DType dtype, const OperandArgs& operand) const {
        return lane.codings[OPERAND].run == 1 ? operand.element : block_bytes(dtype);
    }

    template <int OPERAND>
    KV_INLINE u64 output_address(Output output, const OperandArgs& operand, const Token& token,
                                 int n) const {
        return address_of(operand, token, first_head) + heads_on(n) * operand.head +
               offset_in<OPERAND>(output.dtype, output.dense, operand, n);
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
    template <int OPERAND>
    KV_INLINE u64 scale_address(const Token& token, i64 row, int n) const {
        const Coding coding = lane.codings[OPERAND];
        const ScalesArgs& scales = extras().scales[OPERAND == OUT];
        return first_scale(coding, scales, token, own.rows, row) +
               scale_offset(coding, scales, first_head, column(n));
    }

    template <int OPERAND>
    KV_INLINE void load_scales(const Token& token, i64 row, u32 (&bits)[N]) const {
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            const u64 address = scale_address<OPERAND>(token, row, n) +
                                readable(n, extras().scales[OPERAND == OUT].head);
            bits[n] = load_scale(lane.codings[OPERAND], address);
        }
    }

    // Computes the dynamic scale of each chunk's group, which the group's first thread stores.
    template <int OPERAND>
    KV_INLINE void fit_scales(const Token& token, i64 row, const bool (&live)[N], bool found,
                              u32 (&bits)[N]) const {
        const Coding coding = lane.codings[OPERAND];
        // The parts of a head share a scale only if its group is the whole head.
        const u32 sharers = coding.group == lane.head_size ? parts() : 1;
        const u32 size = coding.group / (sharers * V), place = member % size;
        float peaks[N];
        KV_UNROLL
        for (int n = 0; n < N; n++) peaks[n] = peak_of(coding, x[n]);
        team_fold(thread, HEADS_THREADS, peaks, sharers, thread.index() - place, size, Peak{});
        const ScalesArgs& scales = extras().scales[OPERAND == OUT];
        const u64 first = scale_address<OPERAND>(token, row, 0);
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

    KV_INLINE void balance(const Addresses& at, bool undoes) {
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            if (at.live[n]) apply_balance(remedies(), head(n), column(n), undoes, x[n]);
        }
    }

    KV_INLINE void multiply(float factor) {
        KV_UNROLL
        for (int i = 0; i < N * V; i++) x[i / V][i % V] *= factor;
    }

    KV_INLINE void apply_hadamard() {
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
    template <int OPERAND>
    KV_INLINE void write(Output output, const OperandArgs& operand, const u64 (&address)[N],
                         const bool (&live)[N], bool found, const u32 (&scales)[N]) const {
        const Coding coding = lane.codings[OPERAND];
        Stored stored[N] = {};
        // Blocks are encoded and stored by whole sub-groups, so no thread may leave early.
        const bool blocks = is_block(output.dtype);
        const u64 stride = element_stride<OPERAND>(output.dtype, operand);
        if (!found && !blocks) {
            return store<V>(thread, HEADS_THREADS, output, stride, stored, address, live);
        }
        KV_UNROLL
        for (int n = 0; n < N; n++) {
            KV_IF (is_scaled(lane.codings[OPERAND])) {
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
