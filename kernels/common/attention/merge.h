// Adds up the partial results of the sequences that were cut. A group takes a few queries, and
// has teams of threads for each, which are as wide as a head.
#pragma once

#include "attention/queries.h"

namespace kvrope {

KV_INLINE void merge(const Thread& thread, const AttentionSpec spec, const AttentionArgs& args) {
    constexpr u32 IN_FLIGHT = 5, COLLECTORS = 4;
    const u32 width = args.merged_queries, all = args.tokens * args.heads.value;
    const u32 job_groups = (all + width - 1) / width, job = thread.group() / job_groups;
    const u32 first_query = thread.group() % job_groups * width;
    const Room room = {ATTENTION_THREADS, 1, width, least(width, all - first_query)};
    const auto query_of = [&](u32, u32 number) KV_LAMBDA {
        const u32 own = first_query + least(number, room.count - 1);
        const u32 token = divide(own, args.heads);
        return Query{token, own - token * args.heads.value};
    };
    const u32 head_size = spec.v.head_size, chunks = chunks_in(head_size);
    const u32 chunk = thread.index() % chunks, number = thread.index() / chunks % width;
    const u32 team = thread.index() / chunks / width;
    const Query query = query_of(0, number);

    // Attention lets this kernel start only once its own inputs are ready, so they can be read
    // before the wait. A job is a sequence or, where those are many, the cut at the end of a share.
    const Schedule schedule(thread, spec, args);
    const u32 size = schedule.share_size();
    const bool by_cut = args.batches >= args.shares;
    const Schedule::Found at =
        by_cut ? schedule.find((job + 1) * size) : Schedule::Found{job, schedule.start_of(job)};
    const u32 first = at.start / size;
    const Sequence sequence(spec, args, at.batch);
    const u32 parts = (at.start + schedule.cost_of(sequence) - 1) / size - first + 1;
    const u32 teams = least(ATTENTION_THREADS / chunks / width, spec.has_copies ? LINES : parts);
    const u32 count = team < teams ? (parts + teams - 1 - team) / teams : 0;
    const bool is_idle = parts == 1 || (by_cut && first != job);
    const auto queries = queries_of(thread, spec, args, room, query_of);
    const float* stored = queries.in_scratch(0, query);
    const u32 part_floats = all * partial_pitch(head_size);

    // The exact copies take a chain of loads, which costs nothing while attention still runs.
    Partial sum;
    if (spec.has_copies && !is_idle) {
        queries.load(at.batch, queries.shared(), spec.k.head_size);
        queries.score_copies(sequence, queries.shared(), spec.k.head_size);
        if (team < teams && number < room.count)
            queries.template weigh_copies<3>(at.batch, query, number, chunk, sum, team, teams);
    }
    // Even an idle group waits, or the next kernel could start before attention has finished.
    thread.await_inputs();
    if (is_idle) return;

    sum.add_all<IN_FLIGHT>(count, head_size, chunk, [&](u32 i) KV_LAMBDA {
        const u32 share = first + team + i * teams;
        return stored + part_of(share, share == first) * part_floats;
    });
    // A few teams collect from the others, since one alone would take longer than the loads did.
    if (COLLECTORS <= team && team < teams)
        sum.store(queries.result(team, number), head_size, chunk);
    thread.sync_group();
    if (team < least(teams, COLLECTORS)) {
        sum.add_all<3>((teams - 1 - team) / COLLECTORS, head_size, chunk, [&](u32 i) KV_LAMBDA {
            return queries.result(team + (i + 1) * COLLECTORS, number);
        });
        sum.store(queries.result(team, number), head_size, chunk);
    }
    queries.template conclude<COLLECTORS>(least(teams, COLLECTORS), at.batch, WHOLE, false);
}

}  // namespace kvrope
