// Adds up the partial results of the sequences that were cut. A group takes a few queries, and
// has teams of threads for each, which are as wide as a head.
#pragma once

#include "attention/queries.h"

namespace kvrope {

KV_INLINE void merge(const Thread& thread, const AttentionSpec spec, const AttentionArgs& args) {
    constexpr u32 IN_FLIGHT = 4;
    const u32 count = args.merged_queries, all = args.tokens * args.heads;
    const u32 job_groups = (all + count - 1) / count, job = thread.group() / job_groups;
    const auto query_of = [&](u32 number) KV_LAMBDA {
        const u32 wanted = thread.group() % job_groups * count + number,
                  own = least(wanted, all - 1);
        return Query{own / args.heads, own % args.heads, wanted >= all};
    };
    const u32 head_size = spec.v.head_size, chunks = chunks_in(head_size);
    const u32 chunk = thread.index() % chunks, number = thread.index() / chunks % count;
    const u32 team = thread.index() / chunks / count;
    const Query query = query_of(number);

    // Attention lets this kernel start only once its own inputs are ready, so the lengths can be
    // read before the wait. A job is a sequence or, where those are many, the cut at the end of a
    // share.
    const Schedule schedule(thread, spec, args);
    const u32 size = schedule.share_size();
    const bool by_cut = args.batches >= args.shares;
    const Schedule::Found at =
        by_cut ? schedule.find((job + 1) * size) : Schedule::Found{job, schedule.start_of(job)};
    const u32 first = at.start / size;
    const u32 last = (at.start + schedule.cost_of({spec, args, at.batch}) - 1) / size;
    const u32 teams = least(ATTENTION_THREADS / chunks / count, last - first + 1);
    // Even an idle group waits, or the next kernel could start before attention has finished.
    thread.await_inputs();
    if (first == last || (by_cut && first != job)) return;

    const auto queries = queries_of(thread, spec, args, ATTENTION_THREADS, count, query_of);
    Partial sum;
    for (u32 share = first + team; team < teams && share <= last; share += IN_FLIGHT * teams) {
        Partial parts[IN_FLIGHT];
        KV_UNROLL
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            const u32 own = least(share + i * teams, last);
            const float* stored = queries.in_scratch(part_of(own, own == first), query);
            parts[i] = Partial::load(stored, head_size, chunk);
        }
        KV_UNROLL
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            const bool exists = share + i * teams <= last;
            sum.raise(parts[i].greatest);
            sum.add(exists ? parts[i].greatest : as_float(NEGATIVE_INFINITY), parts[i].total,
                    parts[i].sums);
        }
    }
    if (team < teams) sum.store(queries.result(team, number), head_size, chunk);
    queries.conclude(teams, at.batch, WHOLE);
}

}  // namespace kvrope
