#include "broker/checkpoint/storage.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "broker/checkpoint/share_cache.h"
#include "common/tensor/snapshot.h"
#include "common/util/assert.h"
#include "common/util/path.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    RESTART_PAUSE_MS = 200,
    STAT_CHECK_MS = 5000,
    /* A request may take this long, and more for its size. Each hang doubles that. */
    HANG_MS = 10000,
    SLOWEST_BYTES_PER_MS = 10000,
    MOST_DOUBLINGS = 6,
    /* Deaths at work, with no write in between, before that counts as a problem. */
    MOST_DEATHS = 3,
    FIRST_BACKOFF_MS = 250,
    LONGEST_BACKOFF_MS = 30000,
};

const struct inventory *storage_inventory(const struct storage *storage)
{
    static const struct inventory none;
    return storage->inventory == NULL ? &none : &storage->inventory->inventory;
}

const struct stored_copy *storage_copy(const struct storage *storage, struct share_id id,
                                       bool *flawed)
{
    const struct stored_copy *found = NULL;
    EACH (stored_copy, storage_inventory(storage), stored_copies) {
        if (!shares_equal(stored_copy->id, id))
            continue;
        if (stored_copy_is_usable(stored_copy))
            found = stored_copy;
        else if (flawed != NULL)
            *flawed = true;
    }
    return found;
}

/* New copies go to the first folder, and so can share only its files. */
static bool can_be_shared(const struct broker *broker, const struct stored_copy *stored_copy)
{
    return stored_copy->file.frozen != 0 && stored_copy->folder == 0 &&
           same_job(stored_copy->id.save.run_id, broker->last_reply->keep.run_id) &&
           stored_copy_is_usable(stored_copy);
}

uint64_t storage_has_frozen(const struct broker *broker, const struct storage *storage)
{
    const struct stored_copy *newest = NULL;
    EACH (stored_copy, storage_inventory(storage), stored_copies)
        if (can_be_shared(broker, stored_copy) &&
            (newest == NULL || save_is_older(newest->id.save, stored_copy->id.save)))
            newest = stored_copy;
    return newest == NULL || storage->problem != NULL ? 0 : newest->file.frozen;
}

bool storage_can_take(const struct broker *broker, const struct storage *storage, struct span share)
{
    return snapshot_for(share, storage_has_frozen(broker, storage)).buffer != NULL;
}

static const char *service_name(const struct storage *storage)
{
    return storage->kind == STORAGE_SHARED ? "checkpoint service for " SHARED_DIR_NAME
                                           : "checkpoint service";
}

static void report_problem(struct broker *broker, struct storage *storage, const char *text)
{
    if (storage->last_told != NULL && strcmp(text, storage->last_told) == 0)
        return;
    xreplace(&storage->last_told, "%s", text);
    broker_add_event(broker, EVENT_CHECKPOINT_PROBLEM, NULL, "%s: %s", broker->config.name, text);
}

void storage_fail(struct broker *broker, struct storage *storage, enum message_type with,
                  const char *problem)
{
    if (storage->problem == NULL)
        report_problem(broker, storage, problem);
    xreplace(&storage->problem, "%s", problem);
    storage->problem_with = with;
    if (broker->now_ms >= storage->backoff_until_ms) {
        storage->backoff_ms =
            min_u64(max_u64(2 * storage->backoff_ms, FIRST_BACKOFF_MS), LONGEST_BACKOFF_MS);
        storage->backoff_until_ms = broker->now_ms + storage->backoff_ms;
    }
    heartbeat_soon(broker);
}

/* A share is durable only once it has its manifest, so a successful write alone proves nothing. Nor
 * does one share's download for another's. */
void storage_recover(struct broker *broker, struct storage *storage, enum message_type with)
{
    if (storage->problem == NULL || with == MSG_SNAPSHOT || with == MSG_DOWNLOAD_SHARE ||
        (with != MSG_WRITE_MANIFEST && with != storage->problem_with && with != MSG_UPLOAD_SHARE))
        return;
    free(storage->problem);
    free(storage->last_told);
    storage->problem = storage->last_told = NULL;
    storage->backoff_ms = storage->backoff_until_ms = 0;
    broker_add_event(broker, EVENT_CHECKPOINT_REPAIRED, NULL, "%s: the %s works again",
                     broker->config.name, service_name(storage));
}

void storage_ask(struct broker *broker, struct storage *storage, const struct message *message,
                 uint64_t bytes)
{
    ASSERT(storage_is_running(storage));
    struct storage_request *request = xcalloc(1, sizeof *request);
    *request = (struct storage_request){message->type, .bytes = bytes};
    if (message->type == MSG_SNAPSHOT || message->type == MSG_READ ||
        message->type == MSG_UPLOAD_SHARE)
        request->id = message->snapshot;
    if (message->type == MSG_ADOPT_SHARE || message->type == MSG_DOWNLOAD_SHARE)
        request->id = message->adopt_share.id;
    if (storage->requests == NULL)
        storage->busy_since_ms = broker->now_ms;
    DL_APPEND(storage->requests, request);
    outbox_send(broker->outbox, TO_SERVICE, storage->kind, message);
}

static uint32_t count_requests(const struct storage *storage, enum message_type type)
{
    const struct storage_request *request;
    uint32_t count = 0;
    DL_FOREACH (storage->requests, request)
        count += request->type == type;
    return count;
}

bool storage_may_write(struct broker *broker, const struct storage *storage)
{
    return storage_is_running(storage) && broker_is_due(broker, storage->backoff_until_ms);
}

bool storage_is_writing(const struct storage *storage, struct share_id id)
{
    const struct storage_request *request;
    DL_FOREACH (storage->requests, request)
        if ((request->type == MSG_SNAPSHOT || request->type == MSG_ADOPT_SHARE) &&
            shares_equal(request->id, id))
            return true;
    return false;
}

void storage_write(struct broker *broker, struct storage *storage, struct share_id id,
                   struct span data)
{
    storage_ask(broker, storage, &(struct message){MSG_SNAPSHOT, .snapshot = id, .data = data},
                data.size);
}

/* Only then does the service have the save's tree, which its manifest needs. */
static bool has_written_share(const struct storage *storage, struct save_id id)
{
    EACH (stored_copy, storage_inventory(storage), stored_copies)
        if (stored_copy->condition == COPY_WRITTEN && saves_equal(stored_copy->id.save, id))
            return true;
    return false;
}

void storage_adopt(struct broker *broker, struct storage *storage, const struct copy_task *task)
{
    if (has_written_share(storage, task->id.save))
        storage_ask(broker, storage,
                    &(struct message){MSG_ADOPT_SHARE, .adopt_share = {task->id, task->uploaded}},
                    0);
}

bool storage_can_download(const struct broker *broker, struct share_id id)
{
    const struct storage *storage = &broker->storages[STORAGE_SHARED];
    const struct source *source = &broker->plan->source;
    return storage->only_moves && storage->problem == NULL && saves_equal(id.save, source->id) &&
           id.shares == source->shares_count && id.share < id.shares &&
           source->shares[id.share].is_in_bucket;
}

struct backlog storage_backlog(const struct storage *storage)
{
    struct backlog backlog = {0};
    const struct storage_request *request;
    DL_FOREACH (storage->requests, request)
        if (request->type == MSG_SNAPSHOT || request->type == MSG_UPLOAD_SHARE)
            backlog = (struct backlog){backlog.count + 1, backlog.bytes + request->bytes};
    return backlog;
}

/* The coordinator repeats these orders however slow the disk is, so only one of a kind is
 * queued. */
void storage_pass_on(struct broker *broker, const struct message *message)
{
    struct storage *storage =
        &broker->storages[message->type == MSG_WRITE_MANIFEST ? message->manifest_info.storage
                                                              : message->ask_manifest.storage];
    bool wanted = message->type != MSG_WRITE_MANIFEST ||
                  has_written_share(storage, message->manifest_info.checkpoint.id);
    if (wanted && !storage->only_moves && storage_is_running(storage) &&
        count_requests(storage, message->type) == 0)
        storage_ask(broker, storage, message, 0);
}

static struct storage_request take_request(struct storage *storage)
{
    struct storage_request *first = storage->requests;
    struct storage_request request = *first;
    DL_DELETE(storage->requests, first);
    free(first);
    return request;
}

/* `reply` is NULL if the service has ended first. */
static void end_request(struct broker *broker, const struct storage_request *request,
                        const struct message *reply)
{
    struct open_share *share = shares_find(broker->saves.pending, request->id);
    if (request->type == MSG_READ || request->type == MSG_DOWNLOAD_SHARE)
        shares_on_read(broker, request->id, reply == NULL ? (struct span){0} : reply->data);
    if (request->type != MSG_UPLOAD_SHARE || share == NULL)
        return;
    bool ok = reply != NULL && !text_is_set(reply->store_reply.error);
    share->upload = ok ? UPLOAD_DONE : UPLOAD_NONE;
    share->uploaded = ok ? reply->store_reply.file : (struct share_file){0};
}

static void on_reply(struct broker *broker, struct storage *storage, const struct message *message)
{
    struct storage_request request = take_request(storage);
    storage->busy_since_ms = broker->now_ms;
    end_request(broker, &request, message);
    if (request.type == MSG_MARK) {
        broker->mark.seen_at_ms =
            broker->mark.look_at_ms - min_u64(broker->mark.look_at_ms, MARK_LOOK_MS);
        if (broker->mark.path != NULL)
            broker->mark.visibility = message->store_reply.sees_others          ? VISIBILITY_SHARED
                                      : text_is_set(message->store_reply.error) ? VISIBILITY_FAILED
                                                                                : VISIBILITY_ALONE;
        return;
    }
    if (message->unmapped != NULL) {
        storage_fail(broker, storage, request.type, message->unmapped);
        return;
    }
    if (text_is_set(message->store_reply.error)) {
        storage_fail(broker, storage, request.type, message->store_reply.error);
        return;
    }
    storage_recover(broker, storage, request.type);
    if (request.type == MSG_WRITE_MANIFEST || request.type == MSG_UPLOAD_SHARE) {
        storage->deaths = 0;
        storage->hangs -= storage->hangs > 0;
    }
}

/* A bucket bills each request, so it gets as few for many files as for one. */
static uint64_t stat_check_pause_ms(const struct storage *storage)
{
    const struct inventory *inventory = storage_inventory(storage);
    bool is_calm = path_is_in_bucket(storage->path) && storage->problem == NULL;
    EACH (stored_copy, inventory, stored_copies)
        is_calm &= stored_copy->condition != COPY_UNREADABLE;
    return STAT_CHECK_MS * (uint64_t)(is_calm ? 1 + inventory->stored_copies_count : 1);
}

/* A STORE_REPLY follows each inventory, so only the reply brings the heartbeat forward. */
static void on_message(struct broker *broker, struct storage *storage, struct message *message)
{
    if (message->type == MSG_STORE_REPLY && storage->requests != NULL) {
        on_reply(broker, storage, message);
        heartbeat_soon(broker);
    }
    if (message->type == MSG_STILL_AT_WORK)
        storage->busy_since_ms = broker->now_ms;
    if (message->type == MSG_DISK_PROBLEM)
        report_problem(broker, storage, message->disk_problem.text);
    if (message->type == MSG_MANIFEST)
        broker_tell_coord(broker, &(struct message){MSG_MANIFEST, .manifest = message->manifest});
    if (message->type == MSG_INVENTORY) {
        message_unref(storage->inventory);
        storage->inventory = message_ref(message);
        storage->stat_check_at_ms =
            min_u64(storage->stat_check_at_ms, broker->now_ms + stat_check_pause_ms(storage));
    }
}

static void on_service_exit(struct broker *broker, struct storage *storage, const char *how)
{
    struct strbuf text;
    if (!storage->dying) {
        broker_add_event(broker, EVENT_CHECKPOINT_PROBLEM, NULL, "the %s of %s %s; restarting it",
                         service_name(storage), broker->config.name, how);
        strbuf_set(&text, "the %s keeps dying; check whether memory runs out",
                   service_name(storage));
        if ((storage->requests != NULL || storage->pid == 0) && ++storage->deaths >= MOST_DEATHS)
            storage_fail(broker, storage,
                         storage->requests == NULL ? MSG_STAT_CHECK : storage->requests->type,
                         text.text);
    }
    while (storage->requests != NULL) {
        struct storage_request request = take_request(storage);
        end_request(broker, &request, NULL);
    }
    storage->pid = 0;
    storage->started = storage->dying = false;
    storage->pruned_for = 0;
    storage->start_at_ms = broker->now_ms + max_u64(RESTART_PAUSE_MS, storage->backoff_ms);
    heartbeat_soon(broker);
}

static void end_service(struct broker *broker, struct storage *storage)
{
    if (storage->started && !storage->dying)
        outbox_do(broker->outbox, DO_KILL_SERVICE, storage->kind, NULL);
    storage->dying = storage->started;
}

static void forget_folder(struct storage *storage)
{
    message_unref(storage->inventory);
    free(storage->path);
    free(storage->problem);
    free(storage->last_told);
    storage->inventory = NULL;
    storage->path = storage->problem = storage->last_told = NULL;
    storage->backoff_ms = storage->backoff_until_ms = storage->start_at_ms = 0;
}

static void clear(struct storage *storage)
{
    while (storage->requests != NULL)
        take_request(storage);
    forget_folder(storage);
}

static void follow_shared_dir(struct broker *broker, struct storage *storage)
{
    const struct heartbeat_reply *reply = broker->last_reply;
    bool only_moves = !text_is_set(reply->shared_dir) && text_is_set(reply->bucket);
    const char *wanted = only_moves                       ? reply->bucket
                         : text_is_set(reply->shared_dir) ? reply->shared_dir
                                                          : "";
    uint64_t choice = reply->writer_choice == 0 ? storage->writer_choice : reply->writer_choice;
    /* While this node was out of touch, another may have been the shared dir's writer. */
    bool is_stale = (choice != storage->writer_choice && storage->path != NULL && !only_moves) ||
                    only_moves != storage->only_moves;
    storage->writer_choice = choice;
    storage->only_moves = only_moves;
    if (!is_stale && strcmp(wanted, storage->path == NULL ? "" : storage->path) == 0)
        return;
    end_service(broker, storage);
    forget_folder(storage);
    storage->path = text_is_set(wanted) ? xformat("%s", wanted) : NULL;
    heartbeat_soon(broker);
}

static void end_if_hung(struct broker *broker, struct storage *storage)
{
    struct strbuf text;
    uint64_t allowed_ms =
        (HANG_MS + min_u64(storage->requests->bytes, MAX_BYTES) / SLOWEST_BYTES_PER_MS)
        << storage->hangs;
    if (!broker_is_due(broker, storage->busy_since_ms + allowed_ms))
        return;
    strbuf_set(&text, "the %s has hung for %" PRIu64 " seconds, and is replaced; check its disk",
               service_name(storage), allowed_ms / 1000);
    if (storage->requests->type == MSG_MARK)
        broker->mark.look_at_ms = NEVER;
    else
        storage_fail(broker, storage, storage->requests->type, text.text);
    storage->hangs += storage->hangs < MOST_DOUBLINGS;
    end_service(broker, storage);
}

/* Checksums are verified only on an idle disk, and after the workers here have their state. */
static void scrub(struct broker *broker, struct storage *storage)
{
    bool asked = storage->verification != 0;
    uint64_t largest = 0;
    EACH (worker, broker, workers)
        if (!asked && !worker->process.gone && worker->session.hello != NULL &&
            worker->session.progress.state.plan == 0)
            return;
    EACH (stored_copy, storage_inventory(storage), stored_copies)
        if (!stored_copy->checked)
            largest = max_u64(largest, max_u64(stored_copy->file.size, 1));
    if (largest > 0 && (asked || broker->plan->base.plan != 0 || broker->config.archive))
        storage_ask(broker, storage, &(struct message){.type = MSG_SCRUB}, largest);
}

/* Looks for other nodes' marks in the shared dir periodically, unless that has hung the service. */
static void follow_mark(struct broker *broker, struct storage *storage)
{
    struct own_mark *mark = &broker->mark;
    const struct shared_dir_mark *wanted = &broker->last_reply->mark;
    bool is_wanted = text_is_set(wanted->path) && broker->now_ms < broker->leave_at_ms;
    bool is_over = mark->path != NULL && (!is_wanted || wanted->token != mark->token);
    if (mark->look_at_ms == NEVER) {
        mark->visibility = VISIBILITY_HUNG;
        mark->token = wanted->token;
        mark->seen_at_ms = broker->now_ms;
        return;
    }
    if (!is_over && (!is_wanted || count_requests(storage, MSG_MARK) > 0 ||
                     !broker_is_due(broker, mark->look_at_ms)))
        return;
    if (mark->path == NULL)
        *mark = (struct own_mark){xformat("%s", wanted->path), wanted->token};
    storage_ask(broker, storage,
                &(struct message){MSG_MARK, .mark = {mark->path, mark->token,
                                                     broker->config.incarnation, is_over}},
                0);
    mark->look_at_ms = broker->now_ms + MARK_LOOK_MS;
    if (is_over) {
        free(mark->path);
        *mark = (struct own_mark){0};
    }
}

/* A share that cannot go at once is left to the writer, as are the frozen tensors, which it seldom
 * lacks. */
static void upload_new_shares(struct broker *broker, struct storage *storage)
{
    struct open_share *share;
    DL_FOREACH (broker->saves.pending, share) {
        if (!share->was_offered && storage->only_moves && !is_exit_save(share->id.save) &&
            snapshot_frozen(share->data) == 0 && storage_may_write(broker, storage) &&
            storage_backlog(storage).count < MAX_SHARES) {
            share->upload = UPLOAD_UNDER_WAY;
            storage_ask(
                broker, storage,
                &(struct message){MSG_UPLOAD_SHARE, .upload_share = share->id, .data = share->data},
                share->data.size);
        }
        share->was_offered = true;
    }
}

static void maintain(struct broker *broker, struct storage *storage)
{
    const struct heartbeat_reply *reply = broker->last_reply;
    if (storage->only_moves)
        return;
    if (count_requests(storage, MSG_STAT_CHECK) == 0 &&
        (storage->verification != reply->verification ||
         broker_is_due(broker, storage->stat_check_at_ms))) {
        storage->verification = reply->verification;
        storage->stat_check_at_ms = broker->now_ms + stat_check_pause_ms(storage);
        storage_ask(broker, storage,
                    &(struct message){MSG_STAT_CHECK,
                                      .stat_check = {reply->verification, reply->is_verifying}},
                    0);
    }
    /* Until a new coordinator has chosen the writer, this one may not know all that is there. */
    bool may_prune = storage->kind == STORAGE_NODE || reply->writer_choice != 0;
    if (may_prune &&
        (reply->keep.saves_count > 0 || reply->keep.corrupt.plan != 0 ||
         storage->pruned_for != 0) &&
        storage->pruned_for != broker->saves.keep_digest &&
        count_requests(storage, MSG_PRUNE) <= reply->dismissed) {
        storage->pruned_for = broker->saves.keep_digest;
        storage_ask(broker, storage,
                    &(struct message){MSG_PRUNE, .prune = reply->keep,
                                      .envelope.term = broker->reply_message->envelope.term},
                    0);
    }
    if (storage->kind == STORAGE_NODE)
        follow_mark(broker, storage);
    if (storage->requests == NULL && !reply->dismissed)
        scrub(broker, storage);
}

void storage_on_event(struct broker *broker, const struct broker_event *event)
{
    struct storage *storage = &broker->storages[event->storage];
    if (event->kind == ON_SERVICE_MESSAGE && !storage->dying)
        on_message(broker, storage, event->message);
    if (event->kind == ON_SERVICE_STARTED) {
        storage->pid = event->pid;
        storage->stat_check_at_ms = 0;
        /* A new service's first request must be the scan of its folders. One that has died already
         * has no pid. */
        if (storage_is_running(storage))
            maintain(broker, storage);
    }
    if (event->kind == ON_SERVICE_EXITED)
        on_service_exit(broker, storage, event->how);
}

void storage_advance(struct broker *broker, struct storage *storage)
{
    if (storage->kind == STORAGE_SHARED) {
        follow_shared_dir(broker, storage);
        upload_new_shares(broker, storage);
    }
    if (!storage->started && (storage->kind == STORAGE_NODE || storage->path != NULL) &&
        broker_is_due(broker, storage->start_at_ms)) {
        storage->started = true;
        outbox_do(broker->outbox, DO_START_SERVICE, storage->kind, storage->path);
    }
    if (storage_is_running(storage))
        maintain(broker, storage);
    if (storage_is_running(storage) && storage->requests != NULL)
        end_if_hung(broker, storage);
}

void storages_init(struct broker *broker)
{
    for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
        broker->storages[kind].kind = kind;
}

void storages_discount_absence(struct broker *broker, uint64_t absence_ms)
{
    for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
        broker->storages[kind].busy_since_ms += absence_ms;
}

void storages_clear(struct broker *broker)
{
    for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
        clear(&broker->storages[kind]);
    free(broker->mark.path);
}
