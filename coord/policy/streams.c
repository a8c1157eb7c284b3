#include "coord/policy/streams.h"

#include <stdlib.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/job/checkpoints.h"
#include "coord/job/lifecycle.h"
#include "coord/job/resume.h"
#include "coord/membership/connectivity.h"
#include "coord/membership/nodes.h"
#include "coord/membership/stream_ranks.h"

enum rank_state {
    RANK_VACANT,   /* No node has it. */
    RANK_GIVEN_UP, /* Its worker has more batches, and is not started again. */
    RANK_COMING,   /* Its worker is starting, or is out of reach for now. */
    RANK_PRESENT,
    RANK_DONE, /* All its batches have counted, or its program has left. */
    RANK_STATES,
};

struct rank {
    enum rank_state state;
    uint32_t number;
    const struct node *node;
    const struct worker_heartbeat *worker;
};

struct survey {
    uint32_t counts[RANK_STATES];
    struct rank first[RANK_STATES];
    bool any_dry;
    uint64_t done_step; /* Earlier states may lack batches of the ranks that are done. */
};

static enum rank_state judge(const struct coord *coord, const struct node *node,
                             const struct worker_heartbeat *worker)
{
    if (!stream_ranks_are_known_to(coord, node))
        return node_is_member(node) ? RANK_COMING : RANK_VACANT;
    if (worker->stream_end.is_reached &&
        !lineage_has_undone(&coord->job.record.lineage, worker->stream_end.at))
        return RANK_DONE;
    if (worker->gone)
        return node->state == NODE_UP ? RANK_GIVEN_UP : RANK_VACANT;
    if (node->state == NODE_DOWN && coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS)
        return RANK_COMING;
    if (!node_is_member(node))
        return RANK_VACANT;
    bool is_ready = worker->admitted && !worker->liveness.retiring && !worker->liveness.dry;
    return is_ready && !node->excluded ? RANK_PRESENT : RANK_COMING;
}

static struct survey survey_ranks(const struct coord *coord)
{
    struct survey survey = {0};
    uint32_t count = stream_ranks_count(coord);
    struct rank *ranks = xcalloc(count, sizeof *ranks);
    EACH (node, &coord->membership, nodes) {
        uint32_t number = node->ranks.begin;
        EACH (worker, node->heartbeat, workers) {
            if (node->ranked && number < count && (ranks[number].node == NULL || node_is_up(node)))
                ranks[number] = (struct rank){judge(coord, node, worker), number, node, worker};
            number++;
        }
    }
    for (uint32_t number = 0; number < count; number++) {
        struct rank *rank = &ranks[number];
        rank->number = number;
        if (survey.counts[rank->state]++ == 0)
            survey.first[rank->state] = *rank;
        if (rank->state != RANK_DONE)
            continue;
        survey.done_step = max_u64(survey.done_step, rank->worker->stream_end.at.step);
        survey.any_dry |=
            node_is_connected(rank->node) && rank->worker->admitted && rank->worker->liveness.dry;
    }
    free(ranks);
    return survey;
}

/* The first rank in one of the states up to `last`, or NULL. */
static const struct rank *find_rank(const struct survey *survey, enum rank_state last)
{
    for (enum rank_state state = RANK_VACANT; state <= last; state++)
        if (survey->counts[state] > 0)
            return &survey->first[state];
    return NULL;
}

static struct strbuf name_of(const struct rank *rank)
{
    struct strbuf name;
    if (rank->state == RANK_VACANT)
        strbuf_set(&name, "a node to take over rank %u", rank->number);
    else
        strbuf_set(&name, "%s.%td", rank->node->name,
                   rank->worker - rank->node->heartbeat->workers);
    return name;
}

static char *describe_loss(const struct coord *coord, const struct rank *rank)
{
    bool has_error = rank->state == RANK_GIVEN_UP && text_is_set(rank->worker->error);
    bool resumes = coord->streams.seek || !coord->job.record.spec.every_rank;
    return xformat("the rest of rank %u's batches was not trained on, as its %s%s%s. What has been "
                   "trained is saved%s",
                   rank->number,
                   rank->state == RANK_GIVEN_UP ? "worker has gone" : "node is out of reach",
                   has_error ? ": " : "", has_error ? rank->worker->error : "",
                   resumes ? ", and the same command goes on from there" : "");
}

static void stop_for(struct coord *coord, const struct rank *rank)
{
    if (coord->job.stopping || job_has_ended(coord->job.outcome) || resume_has_ended(coord) ||
        coord->job.head >= coord->job.record.spec.total_steps)
        return;
    char *reason = describe_loss(coord, rank);
    lifecycle_fail_after_stop(coord, reason);
    lifecycle_request_stop(coord);
    free(reason);
}

/* Only a worker that has loaded the state can tell how many steps the epochs have. */
static void refuse_fewer_epochs(struct coord *coord)
{
    struct strbuf reason;
    uint64_t done = coord->change.current.plan.base.step;
    if (coord->job.length == 0 || coord->job.length >= done || job_has_ended(coord->job.outcome))
        return;
    strbuf_set(&reason,
               "its epochs have %" PRIu64 " steps, but the job has done %" PRIu64
               "; ask for more, or start anew with another --dir",
               coord->job.length, done);
    lifecycle_conclude(coord, JOB_FAILED, false, reason.text);
}

/* A loop that cannot be resumed gains nothing from a stop, so it goes on without a lost rank. */
static bool needs_lost_ranks(const struct coord *coord)
{
    return coord->job.record.spec.every_rank &&
           (coord->streams.seek || !coord->streams.has_heard_state || !coord->job.has_stepped);
}

static bool may_come(const struct survey *survey)
{
    return survey->counts[RANK_COMING] + survey->counts[RANK_VACANT] > 0;
}

static struct survey track_ranks(struct coord *coord)
{
    struct streams *streams = &coord->streams;
    struct survey survey = survey_ranks(coord);
    if (may_come(&survey))
        streams->awaited =
            name_of(&survey.first[survey.counts[RANK_COMING] > 0 ? RANK_COMING : RANK_VACANT]);
    streams->lack_rank = (coord->job.record.spec.every_rank && survey.counts[RANK_COMING] > 0) ||
                         (needs_lost_ranks(coord) && find_rank(&survey, RANK_GIVEN_UP) != NULL);
    return survey;
}

void streams_advance(struct coord *coord)
{
    struct streams *streams = &coord->streams;
    refuse_fewer_epochs(coord);
    if (stream_ranks_count(coord) == 0)
        return;
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers) {
            streams->seek |= worker->seeks;
            streams->has_heard_state |= worker->applied.plan != 0;
        }
    struct survey survey = track_ranks(coord);
    const struct rank *missing = find_rank(&survey, RANK_COMING);
    if (needs_lost_ranks(coord) && survey.counts[RANK_GIVEN_UP] > 0 && coord->job.started)
        stop_for(coord, &survey.first[RANK_GIVEN_UP]);
    bool idle =
        survey.any_dry && survey.counts[RANK_PRESENT] == 0 && nodes_have_all_reported(coord);
    if (!idle || !streams->idle)
        streams->idle_since_ms = coord->now_ms;
    streams->idle = idle;
    streams->exhausted = idle && (coord->job.stopping || !may_come(&survey) ||
                                  context_is_due(coord, streams->idle_since_ms + LONG_DEADLINE_MS));
    if (streams->exhausted && missing != NULL)
        stop_for(coord, missing);
}

/* Some things cannot wait for the missing rank: letting a worker go, giving up lost steps or a lost
 * node's ranks, and saving before a wait that may be long. */
static bool needs_plan_now(const struct coord *coord, const struct recovery_point *base,
                           const struct survey *survey)
{
    EACH (node, &coord->membership, nodes)
        if (stream_ranks_are_held_by(coord, node))
            return true;
    return base->releases || base->rolls_back || base->version.step < coord->job.head ||
           (base->checkpoint != NULL && base->checkpoint != checkpoints_newest(coord)) ||
           (survey->counts[RANK_VACANT] > 0 && base->version.step > checkpoints_saved_step(coord));
}

bool streams_weigh(struct coord *coord, struct recovery_point *base)
{
    struct streams *streams = &coord->streams;
    if (stream_ranks_count(coord) == 0)
        return true;
    /* No step could be done without the node, so the job waits for its link instead. */
    EACH (node, &coord->membership, nodes)
        if (coord->job.record.spec.every_rank && node->excluded && node->ranked)
            connectivity_readmit_all(coord);
    /* Choosing the recovery point may have let a node go. */
    struct survey survey = track_ranks(coord);
    bool undoes_an_end = survey.done_step > base->version.step;
    streams->exhausted &= !undoes_an_end || coord->job.stopping;
    if (!coord->job.record.spec.every_rank)
        return true;
    streams->lack_rank |= undoes_an_end;
    if (!streams->lack_rank || base->pause != NO_PAUSE || coord->job.stopping ||
        job_has_ended(coord->job.outcome) || resume_has_ended(coord))
        return true;
    if (undoes_an_end || needs_plan_now(coord, base, &survey)) {
        base->pause = PAUSE_FOR_RANK;
        return true;
    }
    return false;
}

char *streams_explain_loss(const struct coord *coord)
{
    if (!coord->job.record.spec.every_rank || coord->job.stopping || resume_has_ended(coord))
        return NULL;
    struct survey survey = survey_ranks(coord);
    const struct rank *lost = find_rank(&survey, RANK_COMING);
    return lost == NULL || survey.counts[RANK_DONE] == 0 ? NULL : describe_loss(coord, lost);
}

bool streams_have_been_left(const struct coord *coord)
{
    struct survey survey = survey_ranks(coord);
    return survey.counts[RANK_DONE] >=
           (coord->job.record.spec.every_rank ? max_u64(stream_ranks_count(coord), 1) : 1);
}

bool streams_explain_wait(const struct coord *coord, struct strbuf *reason)
{
    const struct streams *streams = &coord->streams;
    if (!streams->idle || streams->exhausted)
        return false;
    strbuf_set(reason, "the other streams have run dry; waiting up to %d seconds for %s",
               LONG_DEADLINE_MS / 1000, streams->awaited.text);
    return true;
}
