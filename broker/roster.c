/* When workers' processes are started, started again and ended. */
#include <stdlib.h>

#include "broker/core.h"
#include "common/must.h"
#include "common/text.h"

enum {
    RESTART_PAUSE_MS = 100,
    LONGEST_PAUSE_MS = 5000,
    /* A worker that keeps being killed within this time is restarted ever more slowly. */
    QUICK_DEATH_MS = 1000,
    /* When a job fails, workers get this long to say so themselves, and then to obey SIGTERM. */
    REPORT_GRACE_MS = 1000,
    TERMINATE_GRACE_MS = 3000,
};

static bool is_leaving(const struct broker *broker)
{
    return broker->now_ms >= broker->leave_at_ms;
}

enum worker_state roster_state(const struct broker *broker, const struct worker *worker)
{
    const struct process *process = &worker->process;
    if (!process->running && process->starts > 0)
        return process->gone && !process->failed ? WORKER_LEFT : WORKER_DEAD;
    if (worker->completed || (worker->trainee.hello == NULL && worker->ranked.left))
        return WORKER_LEFT;
    if (!worker->trainee.admitted)
        return worker->ranked.generation != 0 ? WORKER_TRAINING : WORKER_STARTING;
    const struct plan_worker *planned = broker_planned(broker, worker);
    return planned != NULL && cover_length(planned->slots) > 0 ? WORKER_TRAINING : WORKER_FOLLOWING;
}

static void remember_error(struct worker *worker, const struct broker_event *event)
{
    if (worker->process.error == NULL)
        worker->process.error =
            must_format("%s %s%s%s", worker->name, event->how,
                        text_is_set(event->last_words) ? ": " : "", event->last_words);
}

static void on_death(struct broker *broker, struct worker *worker, const struct broker_event *event)
{
    struct process *process = &worker->process;
    uint32_t allowed = broker->guide->max_restarts;
    bool quick = broker->now_ms - process->started_at_ms < QUICK_DEATH_MS;
    process->quick_deaths = quick ? process->quick_deaths + 1 : 0;
    if (event->exit != EXIT_KILLED) {
        process->failures++;
        remember_error(worker, event);
    }
    process->failed = process->failures > allowed || event->exit == EXIT_CANNOT_START ||
                      job_has_ended(broker->plan->outcome);
    process->gone = process->failed;
    process->start_at_ms =
        broker->now_ms +
        min_u64((uint64_t)RESTART_PAUSE_MS * process->quick_deaths, LONGEST_PAUSE_MS);

    if (job_has_ended(broker->plan->outcome))
        report_note(broker, EVENT_WORKER_DIED, worker, "%s %s after the job had ended",
                    worker->name, event->how);
    else if (event->exit == EXIT_CANNOT_START)
        report_note(broker, EVENT_WORKER_DIED, worker, "%s %s", worker->name, event->how);
    else if (process->gone)
        report_note(broker, EVENT_WORKER_DIED, worker, "%s %s; giving it up after %u restart%s",
                    worker->name, event->how, allowed, plural(allowed));
    else if (event->exit == EXIT_KILLED)
        report_note(broker, EVENT_WORKER_DIED, worker, "%s %s; restarting it", worker->name,
                    event->how);
    else
        report_note(broker, EVENT_WORKER_DIED, worker, "%s %s; restarting it (%u of %u)",
                    worker->name, event->how, process->failures, allowed);
}

void roster_on_exit(struct broker *broker, struct worker *worker, const struct broker_event *event)
{
    struct process *process = &worker->process;
    process->running = false;
    process->pid = 0;
    report_soon(broker);
    if (process->refused || process->told_to_end || broker->plan->outcome == JOB_FAILED) {
        process->gone = true;
        process->failed = process->refused;
    } else if (event->exit == EXIT_CLEAN) {
        process->gone = true;
        if (!job_has_ended(broker->plan->outcome))
            report_note(broker, EVENT_WORKER_LEFT, worker, "%s exited with status 0, and has left",
                        worker->name);
    } else {
        on_death(broker, worker, event);
    }
}

void roster_restart(struct broker *broker, struct worker *worker)
{
    outbox_do(broker->outbox, DO_KILL_WORKER, worker->index, NULL);
    worker->trainee.ended = true;
    report_soon(broker);
}

/* When the worker must be ended, unless it has ended by itself. */
static uint64_t end_time(const struct broker *broker, const struct worker *worker)
{
    const struct plan *plan = broker->plan;
    bool told = worker->trainee.hello != NULL || worker->ranked.wanted;
    if (is_leaving(broker))
        return broker->now_ms;
    if (plan->outcome == JOB_FAILED || worker->process.refused)
        return broker->now_ms + (told || worker->process.refused ? REPORT_GRACE_MS : 0);
    /* After a stop, only workers in the step loop have anything to finish. */
    if (job_has_ended(plan->outcome) && plan->stopping && !worker->completed &&
        (!worker->trainee.admitted || worker->trainee.ended))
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
    process->signal_at_ms = process->told_to_end ? NEVER : broker->now_ms + TERMINATE_GRACE_MS;
    process->told_to_end = true;
}

static void start_if_due(struct broker *broker, struct worker *worker)
{
    struct process *process = &worker->process;
    if (is_leaving(broker) || broker->draining || job_has_ended(broker->plan->outcome)) {
        process->gone = true;
        report_soon(broker);
    } else if (broker->guide_message != NULL && broker_is_due(broker, process->start_at_ms)) {
        process->running = true;
        process->starts++;
        process->started_at_ms = broker->now_ms;
        process->signal_at_ms = NEVER;
        outbox_do(broker->outbox, DO_START_WORKER, worker->index, NULL);
    }
}

void roster_advance(struct broker *broker)
{
    EACH (worker, broker, workers) {
        if (worker->process.running)
            end_if_due(broker, worker);
        else if (!worker->process.gone)
            start_if_due(broker, worker);
    }
}
