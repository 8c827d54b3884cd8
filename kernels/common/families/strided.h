// The strided family: whatever the heads family leaves. Sizes, strides and the rotated span are all
// run-time values, and elements move one by one.
//
// A team covers a piece of a head, eight elements a thread. A head that a stage needs whole is one
// piece, and takes up to `PASSES` sweeps of the whole group. All of it is read before any of it is
// written, which is what makes it safe in place.
#pragma once

#include "access/reader.h"
#include "access/remedies.h"
#include "families/stages.h"

namespace kvrope {

template <int LANE, int PASSES, class Specs>
class Piece : Specs {
    using Specs::lane;
    using Specs::spec;

  public:
    static constexpr int V = 8;

    KV_INLINE Piece(const Thread& thread, Specs specs, const HeadsArgs& args,
                    float (&x)[PASSES][1][V], u32 (&kept)[PASSES][V])
        : Specs(specs), thread(thread), args(args), own(args.lanes[LANE]), x(x), kept(kept) {}

    KV_INLINE void run(Place place) {
        const u32 team = divide(thread.index(), own.team_size);
        const u32 teams = divide(STRIDED_THREADS, own.team_size);
        leader = team * own.team_size.value;
        const Token token =
            token_of(args, own, place.tile, (place.group - own.first_group) * teams + team, 1, 0);
        head = divide(token.team, own.pieces);
        const u64 start = u64(token.team - head * own.pieces.value) * SWEEP;
        length =
            own.head_size - start < PASSES * SWEEP ? u32(own.head_size - start) : PASSES * SWEEP;
        if (!token.live || team >= teams) length = 0;
        const Indexed at = indexed(args, lane.gathers, token);
        const auto piece_of = [&](DType dtype, const OperandArgs& operand,
                                  const Token& token) KV_LAMBDA {
            return address_of(operand, token, head) + bytes_before(start, dtype, operand);
        };
        thread.await_inputs();

        i64 row = lane.gathers || lane.scatters ? -1 : 0;
        if (length != 0 && (lane.gathers || lane.scatters)) {
            row =
                row_of(args, spec.rows, spec.screens_rows, token, address_of(args.rows, at.entry));
        }
        const bool in_range = check_row(row, own.rows, args.fault);
        found = !lane.gathers || in_range;
        i32 positions[4] = {};
        if (length != 0 && (lane.partner != UNROTATED || lane.style & SCALES_BY_POSITION)) {
            load_positions(args, address_of(args.positions, token), true, positions);
        }
        if (spec.shifts && positions[0] == 0) length = 0;
        read(lane.gathers ? at.in_row : token, lane.gathers ? row : 0, start);
        u64 copy = 0;
        KV_IF ((lane.style & (READS_COPIES | WRITES_COPIES)) != 0) {
            if (length != 0 && in_range)
                copy = find_copy(Specs(*this), args, remedies(), token, u32(row), at.in_row.index);
        }
        KV_IF ((lane.style & READS_COPIES) != 0) exchange_copy(copy, false);
        KV_IF (lane.hadamard_first != 0) apply_hadamard();
        KV_IF ((lane.style & UNBALANCES) != 0) balance(true);
        KV_IF (lane.norm && !(lane.style & NORMS_LATE)) normalise();
        KV_IF (lane.partner != UNROTATED) rotate(positions);
        KV_IF ((lane.style & NORMS_LATE) != 0) normalise();
        KV_IF ((lane.style & SCALES_BY_POSITION) != 0) {
            const float factor = position_scale(extras(), positions[0]);
            each([&](float& value, u32) KV_LAMBDA { value *= factor; });
        }
        KV_IF ((lane.style & BALANCES) != 0) balance(false);
        KV_IF (lane.hadamard_last != 0) apply_hadamard();

        KV_IF ((lane.style & WRITES_COPIES) != 0) exchange_copy(copy, true);
        KV_IF (lane.out.dtype != ABSENT) {
            write<OUT>(lane.out, own.out, piece_of(lane.out.dtype, own.out, token), token, 0);
        }
        KV_IF (lane.cache.dtype != ABSENT) {
            if (!in_range) length = 0;
            const Token in_cache = lane.scatters ? at.in_row : token;
            const u64 address =
                piece_of(lane.cache.dtype, own.cache, in_cache) + row_offset(own.rows, row);
            write<CACHE>(lane.cache, own.cache, address, in_cache, row);
        }
    }

  private:
    static constexpr u32 SWEEP = STRIDED_THREADS * V;

    KV_INLINE const LaneExtras& extras() const { return args.extras.lanes[LANE]; }
    KV_INLINE const RemedyArgs& remedies() const { return extras().remedies; }

    static KV_INLINE u64 bytes_before(u64 element, DType dtype, const OperandArgs& operand) {
        return (is_block(dtype) ? element / BLOCK : element) * operand.element;
    }

    // Blocks, groups and the Hadamard transform need a thread's elements to be neighbours. Without
    // them neighbouring threads take neighbouring elements, which memory serves faster.
    KV_INLINE u32 column(int pass, int i) const {
        const u32 member = thread.index() - leader;
        const bool in_chunks = lane.hadamard != 0 || is_block(lane.out.dtype) ||
                               is_block(lane.cache.dtype) ||
                               (lane.codings[OUT].group | lane.codings[CACHE].group) != 0;
        return pass * SWEEP + (in_chunks ? member * V + i : member + i * own.team_size.value);
    }

    KV_INLINE bool rotates(u32 column) const {
        return lane.partner != UNROTATED && column - own.offset < 2 * args.pairs;
    }

    template <class Visit>
    KV_INLINE void each(Visit visit) {
        KV_ROLLED
        for (int pass = 0; pass < PASSES; pass++) {
            KV_UNROLL
            for (int i = 0; i < V; i++) visit(x[pass][0][i], column(pass, i));
        }
    }

    template <int OPERAND>
    KV_INLINE u64 scale_address(const Token& token, i64 row, u32 column) const {
        const Coding coding = lane.codings[OPERAND];
        const ScalesArgs& scales = extras().scales[OPERAND == OUT];
        return first_scale(coding, scales, token, own.rows, row) +
               scale_offset(coding, scales, head, column);
    }

    // `start` is the piece's first element.
    KV_INLINE void read(const Token& token, i64 row, u64 start) {
        const Reader reader = {lane.src, lane.codings[SRC], own.src, extras().scales[0], own.rows};
        HeadAddress piece = reader.locate(token, row, head);
        piece.codes += bytes_before(start, lane.src, own.src);
        KV_ROLLED
        for (int pass = 0; pass < PASSES; pass++) {
            // Decoding comes after all the loads, so that they are in flight together.
            Loaded loaded[V] = {};
            KV_UNROLL
            for (int i = 0; i < V; i++) {
                const u32 at = column(pass, i);
                if (found && at < length) loaded[i] = reader.load_adjacent<1>(piece, at);
            }
            KV_UNROLL
            for (int i = 0; i < V; i++) {
                if (lane.out.keeps_bits || lane.cache.keeps_bits)
                    kept[pass][i] = loaded[i].codes.word[0];
                float value[1];
                reader.values(loaded[i], column(pass, i), value);
                x[pass][0][i] = found && column(pass, i) < length ? value[0] : 0.0f;
            }
        }
    }

    KV_INLINE void exchange_copy(u64 copy, bool stores) {
        each([&](float& value, u32 column) KV_LAMBDA {
            if (copy == 0 || column >= length) return;
            const u64 address = copy + copy_offset(remedies(), head, column);
            float own[1] = {value};
            stores ? store_copy(address, own) : load_copy(address, own);
            value = own[0];
        });
    }

    KV_INLINE void balance(bool undoes) {
        each([&](float& value, u32 column) KV_LAMBDA {
            float own[1] = {value};
            if (column < length) apply_balance(remedies(), head, column, undoes, own);
            value = own[0];
        });
    }

    // Of the head's elements, or of their squares.
    KV_INLINE float sum(bool squares) {
        float sums[1] = {};
        each([&](float& value, u32)
                 KV_LAMBDA { sums[0] = multiply_add(value, squares ? value : 1.0f, sums[0]); });
        team_fold(thread, STRIDED_THREADS, sums, 1, leader, own.team_size.value, Sum{});
        return sums[0];
    }

    // What lies past the head stays 0, so that sums and peaks needn't leave it out.
    KV_INLINE void normalise() {
        const float size = float(u32(own.head_size));
        KV_IF ((lane.style & CENTRES) != 0) {
            const float mean = sum(false) / size;
            each([&](float& value, u32 column)
                     KV_LAMBDA { value = column < length ? value - mean : 0.0f; });
        }
        float squares = sum(true), eps = own.eps;
        if (eps < TINY_EPS) {
            const float lift = lift_for(squares);
            each([&](float& value, u32) KV_LAMBDA { value *= lift; });
            squares = sum(true);
            eps = eps * lift * lift;
        }
        const float factor = inverse_root(squares / size + eps);
        each([&](float& value, u32 column) KV_LAMBDA {
            if (column >= length) return;
            value *= factor;
            KV_IF (lane.weight != ABSENT) {
                float weight =
                    load_value(lane.weight, own.weight + column * own.weight_stride, 0, 1.0f);
                KV_IF ((lane.style & OFFSETS_WEIGHT) != 0) weight += extras().weight_offset;
                value *= weight;
            }
            KV_IF (lane.bias != ABSENT) {
                value +=
                    load_value(lane.bias, extras().bias + column * extras().bias_stride, 0, 1.0f);
            }
        });
    }

    // The pairs meet in shared memory, as many at a time as it holds, and lie there as in a head.
    KV_INLINE void rotate(const i32 (&positions)[4]) {
        u32* slots = thread.shared() + leader * V;
        for (u32 done = 0; done < (PASSES == 1 ? 1 : args.pairs); done += SWEEP / 2) {
            const u32 left = length == 0 ? 0 : args.pairs - done;
            const u32 count = PASSES == 1 || left < SWEEP / 2 ? left : SWEEP / 2;
            const auto slot_of = [&](u32 column) KV_LAMBDA {
                const u32 into = column - own.offset - (done << args.adjacent);
                if (PASSES == 1 || args.adjacent || into < count) return into;
                return into - args.pairs < count ? into - args.pairs + count : ~0u;
            };
            each([&](float& value, u32 column) KV_LAMBDA {
                if (slot_of(column) < 2 * count) slots[slot_of(column)] = as_bits(value);
            });
            thread.sync_group();
            KV_ROLLED
            for (u32 pair = thread.index() - leader; pair < count; pair += own.team_size.value) {
                const u32 first = pair << args.adjacent,
                          second = first + (args.adjacent ? 1 : count);
                float a = as_float(slots[first]), b = as_float(slots[second]);
                rotate_pair(a, b, angle_for(done + pair, positions));
                slots[first] = as_bits(a);
                slots[second] = as_bits(b);
            }
            thread.sync_group();
            each([&](float& value, u32 column) KV_LAMBDA {
                if (slot_of(column) < 2 * count) value = as_float(slots[slot_of(column)]);
            });
            thread.sync_group();
        }
    }

    KV_INLINE Angle angle_for(u32 pair, const i32 (&positions)[4]) const {
        const Stored words = load_bytes<8>(args.steps + pair * sizeof(Step));
        const Step step = {words.word[0], words.word[1]};
        if (spec.cos_sin == ABSENT) return angle_of(step, positions, true, args.magnitude);
        return given_angle(args, spec.cos_sin, position_for(step, positions, true), pair);
    }

    KV_INLINE void apply_hadamard() {
        KV_ROLLED
        for (int pass = 0; pass < PASSES; pass++) {
            hadamard(thread, STRIDED_THREADS, x[pass], lane.hadamard,
                     hadamard_scale(lane.hadamard));
        }
    }

    // Leaves the peak of each chunk in shared memory, in the order of their columns.
    KV_INLINE void share_peaks(Coding coding) const {
        thread.sync_group();
        KV_ROLLED
        for (int pass = 0; pass < PASSES; pass++) {
            thread.shared()[pass * STRIDED_THREADS + thread.index()] =
                as_bits(peak_of(coding, x[pass][0]));
        }
        thread.sync_group();
    }

    // Gives the bits of the scale of the chunk at `column`, and stores those of a dynamic one.
    template <int OPERAND>
    KV_INLINE u32 output_scale(const Token& token, i64 row, u32 column) const {
        const Coding coding = lane.codings[OPERAND];
        if (coding.scales == ABSENT || column >= length) return 0;
        const u64 address = scale_address<OPERAND>(token, row, column);
        if (coding.group == 0) return load_scale(coding, address);
        const u32 first = column - column % coding.group;
        float peak = 0.0f;
        for (u32 other = first; other < first + coding.group; other += V) {
            peak = larger(peak, as_float(thread.shared()[leader + other / V]));
        }
        const u32 bits = found ? scale_for(coding, extras().scales[OPERAND == OUT], peak) : 0;
        if (column == first) store_scale(coding, address, bits);
        return bits;
    }

    template <int OPERAND>
    KV_INLINE void write(Output output, const OperandArgs& operand, u64 address, const Token& token,
                         i64 row) const {
        const DType dtype = output.dtype;
        const Coding coding = lane.codings[OPERAND];
        KV_IF (lane.codings[OPERAND].group != 0) share_peaks(coding);
        KV_ROLLED
        for (int pass = 0; pass < PASSES; pass++) {
            Stored stored;
            KV_IF (is_scaled(lane.codings[OPERAND])) {
                const u32 bits = output_scale<OPERAND>(token, row, column(pass, 0));
                stored = encode_scaled(thread, dtype, coding, x[pass][0],
                                       scale_from(coding, bits, operand.factor));
            } else {
                stored = encode(thread, dtype, x[pass][0], operand.factor);
            }
            KV_UNROLL
            for (int i = 0; i < V; i++) stored.word[i] = found ? stored.word[i] : 0;
            const auto target = [&](int i) KV_LAMBDA {
                return address + column_offset(dtype, column(pass, i), operand.element, coding.run);
            };
            if (is_block(dtype)) {
                if (column(pass, 0) < length)
                    put_block_part(thread, dtype, stored, global<u16>(target(0)));
                continue;
            }
            KV_UNROLL
            for (int i = 0; i < V; i++) {
                const bool is_kept = output.keeps_bits && found && !rotates(column(pass, i));
                const u32 bits = is_kept ? kept[pass][i] : element(dtype, stored, i);
                const u64 to = target(i);
                if (column(pass, i) < length) store_elements<1>(dtype, to, {{bits}});
            }
        }
    }

    const Thread& thread;
    const HeadsArgs& args;
    const LaneArgs& own;
    // The team's first thread.
    u32 leader;
    u32 head;
    // Elements in the piece; 0 in a thread with nothing to write.
    u32 length;
    // Whether the source exists. If its index is padding or past the end, `out` gets zero bytes.
    bool found;
    float (&x)[PASSES][1][V];
    // The source's bits, for an output that keeps them.
    u32 (&kept)[PASSES][V];
};

// Runs lane `LANE` if it is this group's. `PASSES` is that lane's chunks.
template <int LANE, int PASSES, class Specs>
KV_INLINE void strided(const Thread& thread, Specs specs, const HeadsArgs& args) {
    const Place place = place_of(thread, args);
    if (!runs_lane<LANE>(specs, args, place)) return;
    float x[PASSES][1][Piece<LANE, PASSES, Specs>::V];
    u32 kept[PASSES][Piece<LANE, PASSES, Specs>::V];
    Piece<LANE, PASSES, Specs>(thread, specs, args, x, kept).run(place);
}

}  // namespace kvrope
