/* The status: how far the job is, how fast it goes, and what it is waiting for. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/must.h"
#include "coord/core.h"

enum { SAMPLE_MS = 250, STALL_MS = 2000 };

void overview_on_report(struct coord *coord, const struct report *report)
{
    if (report->plan == 0 || report->plan != base_last_plan(coord))
        return;
    if (report->progress.state.step > coord->progress.state.step)
        coord->progress = report->progress;
    if (report->head <= coord->head)
        return;
    coord->head = report->head;
    coord->head_moved_ms = coord->now_ms;
    uint32_t *count = &coord->samples_count;
    if (*count > 0 && coord->now_ms - coord->samples[*count - 1].at_ms < SAMPLE_MS)
        return;
    if (*count == RATE_SAMPLES)
        memmove(coord->samples, coord->samples + 1, --*count * sizeof *coord->samples);
    coord->samples[(*count)++] = (struct rate_sample){coord->now_ms, coord->head};
}

void overview_on_plan(struct coord *coord)
{
    const struct plan *plan = &coord->next.plan;
    if (plan->base.plan == 0 && (job_has_ended(plan->outcome) || !coord->started))
        return;
    if (plan->base.step + 1 < coord->head || plan->source.shares_count > 0) {
        coord->samples_count = 0;
        coord->progress.state.step = min_u64(coord->progress.state.step, plan->base.step);
    }
    coord->head = plan->base.step;
    coord->head_moved_ms = coord->now_ms;
    if (coord->samples_count == 0)
        coord->samples[coord->samples_count++] = (struct rate_sample){coord->now_ms, coord->head};
}

/* Whether the current step has taken much longer than those before it. */
static bool is_stalled(const struct coord *coord)
{
    const struct rate_sample *oldest = &coord->samples[0];
    uint64_t usual_ms = 0;
    if (coord->samples_count > 0 && coord->head > oldest->step)
        usual_ms = (coord->head_moved_ms - oldest->at_ms) / (coord->head - oldest->step);
    return coord->now_ms - coord->head_moved_ms > STALL_MS + 2 * usual_ms;
}

static void fill_rates(const struct coord *coord, struct status *status)
{
    const struct spec *spec = &coord->record.spec;
    const struct rate_sample *oldest = &coord->samples[0];
    if (status->state != JOB_RUNNING || coord->samples_count == 0 || coord->head <= oldest->step ||
        coord->head_moved_ms <= oldest->at_ms || is_stalled(coord))
        return;
    double seconds = (double)(coord->head_moved_ms - oldest->at_ms) / 1000;
    if (!spec->stream)
        status->samples_per_second = (double)(spec_samples_before(spec, coord->head) -
                                              spec_samples_before(spec, oldest->step)) /
                                     seconds;
    if (spec->total_steps != OPEN_ENDED)
        status->seconds_left = (double)(spec->total_steps - coord->head) * seconds /
                               (double)(coord->head - oldest->step);
}

/* The holder that has been quiet for longest, if any has something to do. */
static bool explain_awaited(const struct coord *coord, struct error *reason)
{
    uint64_t longest_ms = 0;
    EACH (node, coord, nodes) {
        EACH (worker, node->report, workers) {
            const struct attendance *its = &worker->attendance;
            if (!node_is_member(node) || !its->awaited || (its->dry && its->quiet_ms == 0) ||
                its->quiet_ms + its->away <= longest_ms)
                continue;
            longest_ms = its->quiet_ms + its->away;
            error_set(reason, "step %" PRIu64 " is waiting for %s.%td%s", coord->head, node->name,
                      worker - node->report->workers, its->away ? " to come back to the loop" : "");
        }
    }
    return longest_ms > 0;
}

static void explain_stall(const struct coord *coord, struct error *reason)
{
    const struct plan *plan = &coord->current.plan;
    bool loaded = plan->source.shares_count == 0 || coord->head > plan->base.step ||
                  members_have_applied(coord, plan->base);
    if (maps_explain_wait(coord, reason) || streams_explain_wait(coord, reason) ||
        explain_awaited(coord, reason))
        return;
    if (loaded && coord->outlook.stuck == plan->stop_at && coord->outlook.saving == NEVER)
        error_set(reason,
                  "saving the state of step %" PRIu64
                  " fails, and is tried until a disk works; a second Ctrl-C gives it up",
                  coord->head);
    else if (!loaded || coord->head >= plan->stop_at)
        error_set(reason, "%s the state of step %" PRIu64 "; see `paceline events` if it lasts",
                  loaded ? "saving" : "loading", coord->head);
    else
        error_set(reason,
                  "step %" PRIu64 " is waiting for the network; check that the nodes can reach "
                  "each other's addresses",
                  coord->head);
}

static void explain_end(const struct coord *coord, struct error *reason)
{
    if (!coord->outlook.closed && !copies_are_at_rest(coord))
        error_set(reason, "checking the checkpoints, and completing their copies");
    EACH (node, coord, nodes)
        EACH (worker, node->report, workers)
            if (node_is_member(node) && !worker->gone)
                error_set(reason, "waiting for %s.%td to exit", node->name,
                          worker - node->report->workers);
    if (coord->reason != NULL)
        error_set(reason, "%s", coord->reason);
}

static enum job_state judge(struct coord *coord, struct error *reason)
{
    const struct plan *plan =
        coord->phase == PHASE_STORING ? &coord->next.plan : &coord->current.plan;
    if (job_has_ended(coord->current.plan.outcome)) {
        explain_end(coord, reason);
        return coord->current.plan.outcome;
    }
    if (coord->waiting_for != NULL && coord->now_ms - coord->change_began_ms > HEARTBEAT_MS) {
        error_set(reason, "%s", coord->waiting_for);
        return JOB_WAITING;
    }
    if (plan->shares > 0 && is_stalled(coord))
        explain_stall(coord, reason);
    if (plan->shares > 0 || plan->world.generation != 0 || job_has_ended(plan->outcome))
        return JOB_RUNNING;
    if (coord->started || admission_may_start(coord, reason))
        error_set(reason, "%s",
                  !coord->started && coord->adoption.waiting_for != NULL
                      ? coord->adoption.waiting_for
                      : "waiting for a worker to reach its first step");
    return JOB_WAITING;
}

static struct error find_problem(const struct coord *coord)
{
    struct error problem = {""};
    EACH (node, coord, nodes) {
        for (enum depot_kind kind = 0; problem.text[0] == '\0' && kind < DEPOT_KINDS; kind++) {
            const struct inventory *depot = census_depot(coord, node, kind);
            if (depot != NULL && !inventory_is_sound(depot))
                error_set(&problem, "%s: %s", node->name, depot->problem);
        }
    }
    if (coord->database_problem != NULL)
        error_set(&problem, "%s", coord->database_problem);
    return problem;
}

static const char *keep_text(struct arena *arena, const char *text)
{
    return must(arena_text(arena, text, strlen(text)));
}

static struct node_status describe(const struct coord *coord, const struct node *node,
                                   struct arena *arena)
{
    const struct report *report = node->report;
    struct node_status status = {
        .name = node->name,
        .state = node->state == NODE_UP && node->excluded ? NODE_EXCLUDED : node->state,
        .pid = report->pid,
        .checkpoint_pid = report->checkpoint_pid,
        .address = report->address,
        .workers = must(arena_alloc(arena, report->workers_count, sizeof *status.workers)),
        .workers_count = report->workers_count};
    for (uint32_t i = 0; i < report->workers_count; i++) {
        const struct worker_report *worker = &report->workers[i];
        const struct plan_worker *planned = change_planned(coord, node, i);
        uint32_t slots = planned == NULL ? 0 : cover_length(planned->slots);
        char *name = must_format("%s.%u", node->name, i);
        status.workers[i] =
            (struct worker_status){.name = keep_text(arena, name),
                                   .state = node->state == NODE_DOWN ? WORKER_DEAD : worker->state,
                                   .pid = worker->pid,
                                   .step = worker->step,
                                   .slots = coord->record.spec.stream ? slots > 0 : slots,
                                   .restarts = worker->restarts};
        free(name);
    }
    return status;
}

struct status overview_status(struct coord *coord, bool for_record, struct arena *arena)
{
    const struct spec *spec = &coord->record.spec;
    const struct keep *stored = &coord->stored.keep;
    const struct checkpoint *newest = publish_newest(coord);
    struct error reason = {{0}};
    struct status status = {.state = judge(coord, &reason),
                            .step = coord->head,
                            .total_steps = spec->total_steps == OPEN_ENDED ? 0 : spec->total_steps,
                            .loss = coord->progress.loss,
                            .lr = coord->progress.lr,
                            .seconds_left = NAN,
                            .plan = coord->current.plan.number,
                            .coordinator.pid = coord->pid,
                            .checkpoints = coord->record.checkpoints_count,
                            .checkpoint.step = newest == NULL ? 0 : newest->id.state.step};
    /* Clients may act on a checkpoint only once it would survive the coordinator. */
    if (!for_record && coord->stored.revision != 0) {
        status.checkpoints = stored->saves_count;
        status.checkpoint.step =
            stored->saves_count == 0 ? 0 : stored->saves[stored->saves_count - 1].state.step;
    }
    status.saving = coord->outlook.saving != NEVER;
    status.checkpoint_problem = keep_text(arena, find_problem(coord).text);
    if (status.state == JOB_RUNNING && text_is_set(status.checkpoint_problem))
        error_set(&reason, "%s%scheckpoints have a problem: %s", reason.text,
                  reason.text[0] == '\0' ? "" : "; ", status.checkpoint_problem);
    status.reason = keep_text(arena, reason.text);
    if (spec->total_steps > 0) {
        status.epoch = min_u64(coord->head, spec->total_steps - 1) / spec_steps_per_epoch(spec);
        fill_rates(coord, &status);
    }
    status.nodes = must(arena_alloc(arena, coord->nodes_count, sizeof *status.nodes));
    EACH (node, coord, nodes)
        status.nodes[status.nodes_count++] = describe(coord, node, arena);
    return status;
}
