#include "broker/workers/supervisor.h"

#include <ctype.h>
#include <stdlib.h>

#include "broker/workers/generation.h"
#include "broker/workers/map_proxy.h"
#include "broker/workers/session.h"
#include "common/util/assert.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    RESTART_PAUSE_MS = 100,
    /* A kill uses up no restart. But this many in a row, each before the worker had done a step,
     * are taken to be the kernel's out-of-memory killer. */
    MAX_IDLE_KILLS = 10,
    /* A program that never comes to the step loop counts as working after this long. */
    SETTLED_MS = 60000,
    /* A worker that fails at start-up waits this long for the others to fail too, or to get on. */
    STARTUP_HOLD_MS = 10000,
    /* A worker that is started only to save gets SETTLED_MS, plus this many times its last
     * start-up. */
    STARTUP_TIMES = 3,
    /* When a job fails, workers get this long to report it themselves, and then to obey SIGTERM. */
    REPORT_GRACE_MS = 1000,
    TERMINATE_GRACE_MS = 3000,
    /* Workers of fixed ranks save their own state. They have as long for that as under torchrun. */
    FIXED_REPORT_GRACE_MS = 3000,
    FIXED_TERMINATE_GRACE_MS = 30000,
};

void supervisor_init(struct broker *broker)
{
    ASSERT(broker->workers_count == broker->config.workers);
    for (uint32_t i = 0; i < broker->workers_count; i++) {
        broker->workers[i].name = xformat("%s.%u", broker->config.name, i);
        broker->workers[i].index = i;
    }
}

void supervisor_clear(struct broker *broker)
{
    EACH (worker, broker, workers) {
        message_unref(worker->session.hello);
        map_proxy_forget(worker);
        free(worker->process.error);
        free(worker->process.late_error);
        free(worker->name);
    }
    message_unref(broker->supervision.admitted_hello);
}

static bool is_leaving(const struct broker *broker)
{
    return broker->now_ms >= broker->leave_at_ms;
}

enum worker_state supervisor_state(const struct broker *broker, const struct worker *worker)
{
    const struct process *process = &worker->process;
    if (!process->running && process->starts > 0)
        return process->gone && !process->failed ? WORKER_LEFT : WORKER_DEAD;
    if (worker->session.hello == NULL ? worker->completed
                                      : worker->completed && worker->session.away)
        return WORKER_LEFT;
    if (!worker->session.admitted)
        return broker_has_fixed_ranks(broker) && process->running ? WORKER_TRAINING
                                                                  : WORKER_STARTING;
    if (session_uses_servers(&worker->session))
        return worker->session.away || worker->session.dry ? WORKER_FOLLOWING : WORKER_TRAINING;
    const struct plan_worker *planned = broker_planned(broker, worker);
    return planned != NULL && range_length(planned->slots) > 0 ? WORKER_TRAINING : WORKER_FOLLOWING;
}

static const char *describe_exit(const struct process *process, const struct broker_event *event)
{
    if (process->hung)
        return "was ended because it hung";
    if (process->starts_over)
        return "was ended so that it begins again with initial weights";
    if (process->has_old_rank)
        return "was ended because the job's ranks have changed since it was started";
    if (process->rereads)
        return "was ended because the job has gone back to before its stream ran dry";
    if (process->stuck_in_abort)
        return "was ended because it held up NCCL's abort";
    return process->released ? "was preempted, and has handed its work on" : event->how;
}

/* As in "n0.1 exited with status 3 in step 7". */
static struct strbuf describe_death(const struct worker *worker, const struct broker_event *event)
{
    const struct process *process = &worker->process;
    struct strbuf text;
    strbuf_set(&text, "%s %s", worker->name, describe_exit(process, event));
    if ((event->exit == EXIT_OWN_ERROR || process->idle_deaths >= MAX_IDLE_KILLS) &&
        process->last_seen.in_step)
        strbuf_set(&text, "%s in step %" PRIu64, text.text, process->last_seen.step);
    return text;
}

static char *with_stderr_tail(const struct worker *worker, const struct broker_event *event)
{
    return xformat("%s%s%s", describe_death(worker, event).text,
                   text_is_set(event->stderr_tail) ? ": " : "", event->stderr_tail);
}

static void keep_first_error(char **error, const struct worker *worker,
                             const struct broker_event *event)
{
    if (*error == NULL)
        *error = with_stderr_tail(worker, event);
}

/* Returns whether the worker is given up. `consequence` gets the end of the event's text, which
 * says what happens next. */
static bool judge_death(struct broker *broker, struct worker *worker,
                        const struct broker_event *event, struct error *consequence)
{
    struct process *process = &worker->process;
    uint32_t allowed = broker->last_reply->max_restarts;
    if (job_has_ended(broker->plan->outcome)) {
        if (event->exit != EXIT_KILLED && worker->completed && !process->hung)
            keep_first_error(&process->late_error, worker, event);
        error_set(consequence, "; the job had done its last step");
        return true;
    }
    if (event->exit != EXIT_KILLED) {
        keep_first_error(&process->error, worker, event);
        process->has_had_error = true;
        process->failed_in = broker->head;
        if (event->exit == EXIT_CANNOT_START)
            return true;
        if (broker_has_fixed_ranks(broker))
            return false;
        if (++process->failures > allowed)
            error_set(consequence, "; giving it up after %u restart%s", allowed, plural(allowed));
        else
            error_set(consequence, "; restarting it (%u of %u)", process->failures, allowed);
        return process->failures > allowed;
    }
    if (process->idle_deaths < MAX_IDLE_KILLS) {
        if (!broker_has_fixed_ranks(broker))
            error_set(consequence, "; restarting it");
        return false;
    }
    error_set(consequence,
              ", and has died %d times in a row before doing a step; check whether memory runs out",
              MAX_IDLE_KILLS);
    xreplace(&process->error, "%s%s", describe_death(worker, event).text, consequence->text);
    return true;
}

/* Numbers are left out, since a rank or a process id does not make it another error. */
static uint64_t digest_error(const struct broker_event *event)
{
    uint64_t digest = 1;
    for (const char *at = event->stderr_tail; at != NULL && *at != '\0'; at++)
        if (!isdigit((unsigned char)*at))
            digest = 131 * digest + (unsigned char)*at;
    return digest | 1;
}

static void note_startup_error(struct broker *broker, struct process *process,
                               const struct broker_event *event, struct error *consequence)
{
    if (event->exit != EXIT_OWN_ERROR || process->starts > 1 || process->hung ||
        broker_has_fixed_ranks(broker) || job_has_ended(broker->plan->outcome))
        return;
    process->startup_error = (struct startup_error){digest_error(event), process->last_seen};
    if (process->gone || broker->last_reply->spec_digest != 0)
        return;
    process->held_until_ms = broker->now_ms + STARTUP_HOLD_MS;
    error_set(consequence, "%s, unless every worker has this error", consequence->text);
}

static struct worker_exit on_death(struct broker *broker, struct worker *worker,
                                   const struct broker_event *event)
{
    struct process *process = &worker->process;
    struct error consequence = {""};
    bool idle = !process->has_stepped && !process->has_old_rank &&
                (process->was_admitted || broker->now_ms - process->started_at_ms < SETTLED_MS);
    process->idle_deaths = idle ? process->idle_deaths + 1 : 0;
    process->start_at_ms =
        broker->now_ms + RESTART_PAUSE_MS * min_u64(process->idle_deaths, MAX_IDLE_KILLS);
    process->gone = process->failed = judge_death(broker, worker, event, &consequence);
    if (idle)
        note_startup_error(broker, process, event, &consequence);
    struct node_event *node_event =
        broker_add_event(broker, EVENT_WORKER_DIED, worker, "%s%s",
                         describe_death(worker, event).text, consequence.text);
    if (node_event != NULL && event->exit == EXIT_OWN_ERROR) {
        node_event->blamed = process->last_seen;
        node_event->error = with_stderr_tail(worker, event);
    }
    bool killed = event->exit == EXIT_KILLED;
    char *text = killed ? xformat("%s%s", describe_death(worker, event).text,
                                  process->gone ? consequence.text : "")
                        : with_stderr_tail(worker, event);
    if (node_event != NULL)
        node_event->cause = xformat("%s", text);
    generation_on_death(broker,
                        (struct first_failure){text, .external = killed, .final = process->gone});
    free(text);
    return (struct worker_exit){.how = describe_exit(process, event)};
}

/* A worker that was started only to save stays left or given up, as it was before. */
static void on_saver_exit(struct broker *broker, struct worker *worker,
                          const struct broker_event *event)
{
    struct process *process = &worker->process;
    bool cut_short = !process->released && !process->told_to_end && !process->refused;
    process->gone = !cut_short || process->hung || event->exit != EXIT_KILLED ||
                    ++process->idle_deaths >= MAX_IDLE_KILLS;
    process->start_at_ms = broker->now_ms + RESTART_PAUSE_MS;
    if (cut_short && process->gone)
        broker_add_event(broker, EVENT_WARNING, worker, "%s before it had saved the servers' state",
                         describe_death(worker, event).text);
}

void supervisor_on_start(struct broker *broker, struct worker *worker, uint32_t pid)
{
    worker->process.pid = pid;
    heartbeat_soon(broker);
}

struct worker_exit supervisor_on_exit(struct broker *broker, struct worker *worker,
                                      const struct broker_event *event)
{
    struct process *process = &worker->process;
    struct worker_exit exit = {0};
    process->running = false;
    process->pid = 0;
    process->must_finish &= event->exit != EXIT_CLEAN;
    heartbeat_soon(broker);
    if (process->only_saves && !worker->completed) {
        on_saver_exit(broker, worker, event);
    } else if (process->refused || process->told_to_end || broker->plan->outcome == JOB_FAILED ||
               broker->failure != NULL) {
        process->gone = true;
        process->failed = process->refused;
        if (broker->draining)
            generation_on_death(
                broker, (struct first_failure){"a node has been drained", .external = true});
        exit.how = broker->draining ? "was ended, since its node is leaving" : "has been ended";
    } else if (process->hung || process->released) {
        struct broker_event explained = *event;
        explained.exit = process->hung ? EXIT_OWN_ERROR : EXIT_KILLED;
        exit = on_death(broker, worker, &explained);
    } else if (event->exit == EXIT_CLEAN) {
        process->gone = true;
        exit.has_left = true;
        if (!process->stream_end.is_reached)
            process->stream_end = (struct stream_end){true, process->left_state};
        if (!job_has_ended(broker->plan->outcome) && !broker_has_fixed_ranks(broker))
            broker_add_event(broker, EVENT_WORKER_LEFT, worker,
                             "%s exited with status 0, and has left", worker->name);
    } else {
        exit = on_death(broker, worker, event);
    }
    return exit;
}

void supervisor_on_must_finish(struct broker *broker, struct worker *worker)
{
    worker->process.must_finish = true;
    heartbeat_soon(broker);
}

void supervisor_begin_generation(struct worker *worker)
{
    struct process *process = &worker->process;
    process->gone = process->failed = process->refused = process->told_to_end = false;
    process->only_saves = false;
    process->starts_in_generation = 0;
    process->start_at_ms = process->held_until_ms = 0;
}

void supervisor_restart(struct broker *broker, struct worker *worker)
{
    outbox_do(broker->outbox, DO_KILL_WORKER, worker->index, NULL);
    worker->session.ended = true;
    heartbeat_soon(broker);
}

void supervisor_start_over(struct broker *broker, struct worker *worker)
{
    worker->process.starts_over = true;
    supervisor_restart(broker, worker);
}

void supervisor_check_stream(struct broker *broker, struct worker *worker)
{
    const struct ranking *ranking = &broker->generation.ranking;
    const struct session *session = &worker->session;
    struct process *process = &worker->process;
    if (!session->hello->hello.spec.stream || session->ended ||
        job_has_ended(broker->plan->outcome))
        return;
    /* A coordinator that has restarted may rank a newcomer before it knows of the streams. */
    process->has_old_rank = (ranking->has_streams || !session->admitted) &&
                            (process->world_size != ranking->world_size ||
                             process->rank != ranking->ranks.begin + worker->index);
    process->rereads = session->dry && broker->plan->base.plan != 0 &&
                       lineage_has_undone(&broker->plan->lineage, session->dry_at);
    if (process->has_old_rank || process->rereads)
        supervisor_restart(broker, worker);
}

void supervisor_on_new_ranks(struct broker *broker)
{
    EACH (worker, broker, workers)
        if (broker->generation.ranking.world_size == 0)
            worker->process.stream_end.is_reached = false;
}

void supervisor_kill_in_abort(struct broker *broker, struct worker *worker)
{
    worker->process.stuck_in_abort = true;
    supervisor_restart(broker, worker);
}

void supervisor_kill_as_hung(struct broker *broker, struct worker *worker)
{
    if (!worker->process.hung)
        supervisor_restart(broker, worker);
    worker->process.hung = true;
}

/* Returns when the worker must be sent SIGTERM, or NEVER. */
static uint64_t end_time(const struct broker *broker, const struct worker *worker)
{
    const struct plan *plan = broker->plan;
    bool told = worker->session.hello != NULL || worker->group_session.connected;
    if (is_leaving(broker))
        return broker->now_ms;
    if (broker->generation.over)
        return broker->now_ms + (worker->group_session.connected ? FIXED_REPORT_GRACE_MS : 0);
    if (plan->outcome == JOB_FAILED || worker->process.refused)
        return broker->now_ms + (told || worker->process.refused ? REPORT_GRACE_MS : 0);
    /* A worker that starts late is left to hear the outcome, unless the job was stopped or the
     * worker is merely a restart. One with other ranks than the job's would never be admitted. */
    const struct ranking *ranking = &broker->generation.ranking;
    bool unwanted = plan->stopping || (worker->process.starts > 1 && !told) ||
                    (ranking->has_streams && worker->process.world_size != ranking->world_size);
    if (job_has_ended(plan->outcome) && unwanted && !worker->completed &&
        (!worker->session.admitted || worker->session.ended))
        return broker->now_ms + (told ? REPORT_GRACE_MS : 0);
    return NEVER;
}

static void end_if_due(struct broker *broker, struct worker *worker)
{
    struct process *process = &worker->process;
    if (!process->told_to_end)
        process->signal_at_ms = min_u64(process->signal_at_ms, end_time(broker, worker));
    if (!broker_is_due(broker, process->signal_at_ms))
        return;
    outbox_do(broker->outbox, process->told_to_end ? DO_KILL_WORKER : DO_TERMINATE_WORKER,
              worker->index, NULL);
    uint64_t grace_ms =
        broker_has_fixed_ranks(broker) ? FIXED_TERMINATE_GRACE_MS : TERMINATE_GRACE_MS;
    process->signal_at_ms = process->told_to_end ? NEVER : broker->now_ms + grace_ms;
    process->told_to_end = true;
}

static bool may_start(const struct broker *broker, const struct process *process)
{
    return broker->generation.ranking.world_size != 0 && !broker->generation.over &&
           (process->starts_in_generation == 0 || !broker_has_fixed_ranks(broker));
}

static bool is_held(struct broker *broker, const struct process *process)
{
    return broker->last_reply->spec_digest == 0 && !broker_is_due(broker, process->held_until_ms);
}

static void start_if_due(struct broker *broker, struct worker *worker)
{
    struct process *process = &worker->process;
    if (is_leaving(broker) || (broker->draining && !process->only_saves) ||
        broker->failure != NULL || job_has_ended(broker->plan->outcome)) {
        process->gone = true;
        process->failed |= process->starts == 1 && process->startup_error.digest != 0 &&
                           broker->plan->outcome == JOB_FAILED;
        heartbeat_soon(broker);
    } else if (may_start(broker, process) && !is_held(broker, process) &&
               broker_is_due(broker, process->start_at_ms)) {
        ASSERT(!process->running && !process->gone);
        process->running = true;
        process->starts++;
        process->starts_in_generation++;
        process->has_stepped = process->was_admitted = process->hung = process->released = false;
        process->stuck_in_abort = process->starts_over = false;
        process->has_old_rank = process->rereads = false;
        process->rank = broker->generation.ranking.ranks.begin + worker->index;
        process->world_size = broker->generation.ranking.world_size;
        process->last_seen = (struct position){0};
        process->step = 0;
        process->lowest_head = broker->head;
        process->started_at_ms = broker->now_ms;
        process->signal_at_ms = NEVER;
        outbox_do(broker->outbox, DO_START_WORKER, worker->index, NULL);
    }
}

void supervisor_start_saver(struct broker *broker, uint64_t step)
{
    struct worker *worker = NULL;
    EACH (each, broker, workers) {
        if (!each->process.gone)
            return;
        if (worker == NULL || each->process.commits > worker->process.commits)
            worker = each;
    }
    if (step <= broker->supervision.saver_step || worker == NULL || is_leaving(broker) ||
        broker_has_fixed_ranks(broker))
        return;
    broker->supervision.saver_step = step;
    worker->process.gone = worker->process.refused = worker->process.told_to_end = false;
    worker->process.only_saves = true;
    worker->process.idle_deaths = 0;
    broker_add_event(broker, EVENT_WARNING, worker,
                     "no worker is left, so %s is started again only to save the servers' state",
                     worker->name);
}

/* The saver's program may be waiting for the other ranks, which have not been started. */
static bool saver_is_overdue(struct broker *broker, const struct process *process)
{
    return process->only_saves && !process->was_admitted &&
           broker_is_due(broker,
                         process->started_at_ms + SETTLED_MS + STARTUP_TIMES * process->startup_ms);
}

void supervisor_advance(struct broker *broker)
{
    EACH (worker, broker, workers) {
        if (worker->process.running && saver_is_overdue(broker, &worker->process))
            supervisor_kill_as_hung(broker, worker);
        if (worker->process.running)
            end_if_due(broker, worker);
        else if (!worker->process.gone)
            start_if_due(broker, worker);
    }
}
