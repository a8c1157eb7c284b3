/* The broker's part in checkpoints: it tells workers when to copy their shares, and stands between
 * the checkpoint service and everyone else. */
#include <stdlib.h>
#include <utlist.h>

#include "broker/core.h"
#include "common/must.h"
#include "common/text.h"

/* With more than this waiting for the disk, saves are skipped. */
#define MAX_WRITE_BYTES (64 * MIB)

enum { MAX_WRITES = 64, SERVICE_PAUSE_MS = 200, SHARE_LIFETIME_MS = 2000 };

static void close_share(struct service *service, struct open_share *share)
{
    DL_DELETE(service->open_shares, share);
    span_drop(&share->data);
    free(share);
}

static void close_shares(struct service *service)
{
    while (service->open_shares != NULL)
        close_share(service, service->open_shares);
}

void saves_clear(struct service *service)
{
    close_shares(service);
    message_unref(service->holdings);
}

static bool is_due(const struct plan *plan, uint64_t step)
{
    if (step < plan->base.step || (step == plan->base.step && plan->source.holders_count > 0))
        return false;
    return step == plan->stop_at || step == plan->save_at ||
           (plan->save_every > 0 && step > 0 && step % plan->save_every == 0);
}

/* The node's workers must all take part in a save, or all skip it. */
static bool decide_to_skip(struct broker *broker, struct save_id id)
{
    struct service *service = &broker->service;
    bool busy = service->pid == 0 || service->writes >= MAX_WRITES ||
                service->write_bytes >= MAX_WRITE_BYTES;
    /* Nothing follows the last state, so its save can wait. */
    if (id.state.step == broker->plan->stop_at)
        return busy;
    if (saves_equal(id, service->decided))
        return service->skipping;
    /* A new plan saves its base again, which says nothing of the disk. */
    if (busy && service->pid != 0 && id.state.step > broker->plan->base.step) {
        service->skipped_save = broker->plan->number;
        report_soon(broker);
    }
    service->decided = id;
    return service->skipping = busy;
}

void saves_offer(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct trainee *trainee = &worker->trainee;
    if (!is_due(plan, trainee->holds.step))
        return;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct save_id id = {broker->links.self.epoch, plan->number, trainee->holds};
    if (planned == NULL || planned->share >= plan->shares || saves_equal(id, trainee->saved) ||
        decide_to_skip(broker, id))
        return;
    trainee->saved = id;
    trainee->snapshots++;
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_SAVE, .save = {id, planned->share, plan->shares}});
}

bool saves_await(const struct broker *broker, const struct worker *worker)
{
    const struct trainee *trainee = &worker->trainee;
    const struct plan_worker *planned = broker_planned(broker, worker);
    bool asked =
        trainee->saved.attempt == broker->plan->number && trainee->saved.state.step == broker->head;
    return planned->share < broker->plan->shares ? !asked || trainee->snapshots > 0
                                                 : trainee->progress.state.step < broker->head;
}

static void lose_save(struct broker *broker)
{
    broker->service.failed_save = broker->plan->number;
    report_soon(broker);
}

void saves_on_snapshot(struct broker *broker, const struct message *message)
{
    struct service *service = &broker->service;
    if (service->pid == 0) {
        lose_save(broker);
        return;
    }
    outbox_send(broker->outbox, TO_SERVICE, 0, message);
    service->writes++;
    service->write_bytes += message->data.size;
}

void saves_on_seal(struct broker *broker, const struct message *message)
{
    /* The coordinator repeats it with each heartbeat, however slow the disk. */
    if (broker->service.pid == 0 || broker->service.sealing)
        return;
    outbox_send(broker->outbox, TO_SERVICE, 0, message);
    broker->service.sealing = true;
}

static struct open_share *find_open(const struct service *service, struct share_id id)
{
    struct open_share *share;
    DL_FOREACH (service->open_shares, share)
        if (shares_equal(share->id, id))
            return share;
    return NULL;
}

struct blob saves_read(struct broker *broker, struct share_id id)
{
    struct service *service = &broker->service;
    const struct source *source = &broker->plan->source;
    if (!saves_equal(id.save, source->id) || id.shares != source->holders_count ||
        id.share >= id.shares)
        return (struct blob){.status = PIECE_GONE};
    struct open_share *share = find_open(service, id);
    if (share == NULL && service->pid != 0) {
        share = must_alloc(1, sizeof *share);
        share->id = id;
        DL_APPEND(service->open_shares, share);
        outbox_send(broker->outbox, TO_SERVICE, 0, &(struct message){MSG_READ, .read = id});
    }
    if (share == NULL || !share->answered)
        return (struct blob){.status = PIECE_LATER};
    if (share->data.buffer == NULL)
        return (struct blob){.status = PIECE_GONE};
    share->used_at_ms = broker->now_ms;
    return (struct blob){PIECE_DATA, .names.name = id.save.state, .data = share->data};
}

static void note_problem(struct broker *broker, const char *text)
{
    report_note(broker, EVENT_CHECKPOINT_PROBLEM, NULL, "%s: %s", broker->config.name, text);
}

static void on_receipt(struct broker *broker, const struct message *message)
{
    struct service *service = &broker->service;
    const struct receipt *receipt = &message->written;
    struct open_share *share = find_open(service, receipt->id);
    if (message->type == MSG_WRITTEN && service->writes > 0) {
        /* Shares are of nearly one size. */
        service->write_bytes -= service->write_bytes / service->writes;
        service->writes--;
    }
    if (message->type == MSG_SEALED)
        service->sealing = false;
    if (message->type == MSG_SHARE && share != NULL && !share->answered) {
        share->answered = true;
        share->data = span_ref(message->data);
        share->used_at_ms = broker->now_ms;
    }
    if (!text_is_set(receipt->error))
        return;
    /* Reads and saves are tried again and again, which is said once in each plan. */
    uint32_t *failed = message->type == MSG_SHARE ? &service->failed_read : &service->failed_save;
    if (*failed != broker->plan->number)
        note_problem(broker, receipt->error);
    *failed = broker->plan->number;
    report_soon(broker);
}

static void on_message(struct broker *broker, struct message *message)
{
    if (message->type == MSG_WRITTEN || message->type == MSG_SEALED || message->type == MSG_SHARE)
        on_receipt(broker, message);
    if (message->type == MSG_DISK_PROBLEM)
        note_problem(broker, message->disk_problem.text);
    if (message->type == MSG_HOLDINGS) {
        message_unref(broker->service.holdings);
        broker->service.holdings = message_ref(message);
        report_soon(broker);
    }
}

void saves_on_service(struct broker *broker, const struct broker_event *event)
{
    struct service *service = &broker->service;
    if (event->kind == ON_SERVICE_MESSAGE)
        on_message(broker, event->message);
    if (event->kind == ON_SERVICE_STARTED)
        service->pid = event->pid;
    if (event->kind == ON_SERVICE_EXITED) {
        close_shares(service);
        *service = (struct service){.start_at_ms = broker->now_ms + SERVICE_PAUSE_MS,
                                    .holdings = service->holdings};
        lose_save(broker);
        report_note(broker, EVENT_CHECKPOINT_PROBLEM, NULL,
                    "the checkpoint service of %s %s; restarting it", broker->config.name,
                    event->how);
    }
}

void saves_advance(struct broker *broker)
{
    struct service *service = &broker->service;
    const struct guide *guide = broker->guide;
    if (broker_is_due(broker, service->start_at_ms)) {
        outbox_do(broker->outbox, DO_START_SERVICE, 0, NULL);
        service->start_at_ms = NEVER;
    }
    if (service->pid != 0 && guide->keep_count > 0 &&
        !saves_equal(guide->keep[guide->keep_count - 1], service->pruned_for)) {
        service->pruned_for = guide->keep[guide->keep_count - 1];
        outbox_send(broker->outbox, TO_SERVICE, 0,
                    &(struct message){MSG_PRUNE, .prune = {guide->keep, guide->keep_count}});
    }
    struct open_share *share;
    struct open_share *following;
    DL_FOREACH_SAFE (service->open_shares, share, following)
        if (share->answered && broker->now_ms - share->used_at_ms > SHARE_LIFETIME_MS)
            close_share(service, share);
}
