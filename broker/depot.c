/* The checkpoint services: starting them, asking them, and noticing when they fail or hang. */
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "broker/core.h"
#include "common/must.h"
#include "common/text.h"

enum {
    RESTART_PAUSE_MS = 200,
    PATROL_MS = 5000,
    /* A request may take this long, and more for its size. Each hang doubles that. */
    HANG_MS = 10000,
    SLOWEST_BYTES_PER_MS = 10000,
    MOST_DOUBLINGS = 6,
    /* Deaths at work, with no write in between, before that counts as a problem. */
    MOST_DEATHS = 3,
    FIRST_REST_MS = 250,
    LONGEST_REST_MS = 30000,
};

const struct inventory *depot_inventory(const struct depot *depot)
{
    static const struct inventory none;
    return depot->inventory == NULL ? &none : &depot->inventory->inventory;
}

const struct holding *depot_copy(const struct depot *depot, struct share_id id, bool *flawed)
{
    const struct holding *found = NULL;
    EACH (holding, depot_inventory(depot), holdings) {
        if (!shares_equal(holding->id, id))
            continue;
        if (holding_is_usable(holding))
            found = holding;
        else if (flawed != NULL)
            *flawed = true;
    }
    return found;
}

static const char *title(const struct depot *depot)
{
    return depot->kind == DEPOT_VOLUME ? "checkpoint service for " VOLUME_NAME
                                       : "checkpoint service";
}

static void tell(struct broker *broker, struct depot *depot, const char *text)
{
    if (depot->last_told != NULL && strcmp(text, depot->last_told) == 0)
        return;
    must_replace(&depot->last_told, "%s", text);
    report_note(broker, EVENT_CHECKPOINT_PROBLEM, NULL, "%s: %s", broker->config.name, text);
}

void depot_fail(struct broker *broker, struct depot *depot, enum message_type with,
                const char *problem)
{
    if (depot->problem == NULL)
        tell(broker, depot, problem);
    must_replace(&depot->problem, "%s", problem);
    depot->problem_with = with;
    if (broker->now_ms >= depot->rest_until_ms) {
        depot->rest_ms = min_u64(max_u64(2 * depot->rest_ms, FIRST_REST_MS), LONGEST_REST_MS);
        depot->rest_until_ms = broker->now_ms + depot->rest_ms;
    }
    report_soon(broker);
}

/* A share counts only once it is sealed, so a write alone proves nothing. */
void depot_recover(struct broker *broker, struct depot *depot, enum message_type with)
{
    if (depot->problem == NULL || with == MSG_SNAPSHOT ||
        (with != MSG_SEAL && with != depot->problem_with))
        return;
    free(depot->problem);
    free(depot->last_told);
    depot->problem = depot->last_told = NULL;
    depot->rest_ms = depot->rest_until_ms = 0;
    report_note(broker, EVENT_CHECKPOINT_REPAIRED, NULL, "%s: the %s works again",
                broker->config.name, title(depot));
}

void depot_ask(struct broker *broker, struct depot *depot, const struct message *message,
               uint64_t bytes)
{
    struct request *request = must_alloc(1, sizeof *request);
    *request = (struct request){message->type, .bytes = bytes};
    if (message->type == MSG_SNAPSHOT || message->type == MSG_READ)
        request->id = message->snapshot;
    if (depot->requests == NULL)
        depot->busy_since_ms = broker->now_ms;
    DL_APPEND(depot->requests, request);
    outbox_send(broker->outbox, TO_SERVICE, depot->kind, message);
}

static uint32_t count_requests(const struct depot *depot, enum message_type type)
{
    const struct request *request;
    uint32_t count = 0;
    DL_FOREACH (depot->requests, request)
        count += request->type == type;
    return count;
}

bool depot_may_write(struct broker *broker, const struct depot *depot)
{
    return depot_is_running(depot) && broker_is_due(broker, depot->rest_until_ms);
}

bool depot_is_writing(const struct depot *depot, struct share_id id)
{
    const struct request *request;
    DL_FOREACH (depot->requests, request)
        if (request->type == MSG_SNAPSHOT && shares_equal(request->id, id))
            return true;
    return false;
}

void depot_write(struct broker *broker, struct depot *depot, struct share_id id, struct span data)
{
    depot_ask(broker, depot, &(struct message){MSG_SNAPSHOT, .snapshot = id, .data = data},
              data.size);
}

struct backlog depot_backlog(const struct depot *depot)
{
    struct backlog backlog = {0};
    const struct request *request;
    DL_FOREACH (depot->requests, request)
        if (request->type == MSG_SNAPSHOT)
            backlog = (struct backlog){backlog.count + 1, backlog.bytes + request->bytes};
    return backlog;
}

/* The coordinator repeats these, however slow the disk. */
void depot_pass_on(struct broker *broker, const struct message *message)
{
    struct depot *depot = &broker->depots[message->type == MSG_SEAL ? message->seal.depot
                                                                    : message->ask_manifest.depot];
    bool wanted = message->type != MSG_SEAL;
    EACH (holding, depot_inventory(depot), holdings)
        wanted |= holding->condition == COPY_WRITTEN &&
                  saves_equal(holding->id.save, message->seal.checkpoint.id);
    if (wanted && depot_is_running(depot) && count_requests(depot, message->type) == 0)
        depot_ask(broker, depot, message, 0);
}

static struct request take_request(struct depot *depot)
{
    struct request *first = depot->requests;
    struct request request = *first;
    DL_DELETE(depot->requests, first);
    free(first);
    return request;
}

static void on_receipt(struct broker *broker, struct depot *depot, const struct message *message)
{
    struct request request = take_request(depot);
    depot->busy_since_ms = broker->now_ms;
    if (request.type == MSG_READ)
        shares_on_read(broker, request.id, message->data);
    if (request.type == MSG_MARK) {
        broker->mark.seen_at_ms =
            broker->mark.look_at_ms - min_u64(broker->mark.look_at_ms, MARK_LOOK_MS);
        if (broker->mark.path != NULL)
            broker->mark.sight = message->receipt.sees_others          ? SIGHT_SHARED
                                 : text_is_set(message->receipt.error) ? SIGHT_FAILED
                                                                       : SIGHT_ALONE;
        return;
    }
    if (message->unmapped != NULL) {
        depot_fail(broker, depot, request.type, message->unmapped);
        return;
    }
    if (text_is_set(message->receipt.error)) {
        depot_fail(broker, depot, request.type, message->receipt.error);
        return;
    }
    depot_recover(broker, depot, request.type);
    if (request.type == MSG_SEAL) {
        depot->deaths = 0;
        depot->hangs -= depot->hangs > 0;
    }
}

/* A receipt follows each inventory, and the report waits for that. */
static void on_message(struct broker *broker, struct depot *depot, struct message *message)
{
    if (message->type == MSG_RECEIPT && depot->requests != NULL) {
        on_receipt(broker, depot, message);
        report_soon(broker);
    }
    if (message->type == MSG_DISK_PROBLEM)
        tell(broker, depot, message->disk_problem.text);
    if (message->type == MSG_MANIFEST)
        report_to_coord(broker, &(struct message){MSG_MANIFEST, .manifest = message->manifest});
    if (message->type == MSG_INVENTORY) {
        message_unref(depot->inventory);
        depot->inventory = message_ref(message);
    }
}

static void on_exit_news(struct broker *broker, struct depot *depot, const char *how)
{
    struct error text;
    if (!depot->dying) {
        report_note(broker, EVENT_CHECKPOINT_PROBLEM, NULL, "the %s of %s %s; restarting it",
                    title(depot), broker->config.name, how);
        error_set(&text, "the %s keeps dying; check whether memory runs out", title(depot));
        if ((depot->requests != NULL || depot->pid == 0) && ++depot->deaths >= MOST_DEATHS)
            depot_fail(broker, depot, depot->requests == NULL ? MSG_PATROL : depot->requests->type,
                       text.text);
    }
    while (depot->requests != NULL) {
        struct request request = take_request(depot);
        if (request.type == MSG_READ)
            shares_on_read(broker, request.id, (struct span){0});
    }
    depot->pid = 0;
    depot->started = depot->dying = false;
    depot->pruned_for = 0;
    depot->start_at_ms = broker->now_ms + max_u64(RESTART_PAUSE_MS, depot->rest_ms);
    report_soon(broker);
}

static void end_service(struct broker *broker, struct depot *depot)
{
    if (depot->started && !depot->dying)
        outbox_do(broker->outbox, DO_KILL_SERVICE, depot->kind, NULL);
    depot->dying = depot->started;
}

static void forget_folder(struct depot *depot)
{
    message_unref(depot->inventory);
    free(depot->path);
    free(depot->problem);
    free(depot->last_told);
    depot->inventory = NULL;
    depot->path = depot->problem = depot->last_told = NULL;
    depot->rest_ms = depot->rest_until_ms = depot->start_at_ms = 0;
}

void depot_clear(struct depot *depot)
{
    while (depot->requests != NULL)
        take_request(depot);
    forget_folder(depot);
}

static void follow_volume(struct broker *broker, struct depot *depot)
{
    const char *wanted = text_is_set(broker->guide->volume) ? broker->guide->volume : "";
    uint64_t term = broker->guide->volume_term == 0 ? depot->term : broker->guide->volume_term;
    /* While this node was out of touch, another may have kept the volume and written to it. */
    bool is_stale = term != depot->term && depot->path != NULL;
    depot->term = term;
    if (!is_stale && strcmp(wanted, depot->path == NULL ? "" : depot->path) == 0)
        return;
    end_service(broker, depot);
    forget_folder(depot);
    depot->path = text_is_set(wanted) ? must_format("%s", wanted) : NULL;
    report_soon(broker);
}

static void watch(struct broker *broker, struct depot *depot)
{
    struct error text;
    uint64_t allowed_ms =
        (HANG_MS + min_u64(depot->requests->bytes, MAX_BYTES) / SLOWEST_BYTES_PER_MS)
        << depot->hangs;
    if (!broker_is_due(broker, depot->busy_since_ms + allowed_ms))
        return;
    error_set(&text, "the %s has hung for %" PRIu64 " seconds, and is replaced; check its disk",
              title(depot), allowed_ms / 1000);
    if (depot->requests->type == MSG_MARK)
        broker->mark.look_at_ms = NEVER;
    else
        depot_fail(broker, depot, depot->requests->type, text.text);
    depot->hangs += depot->hangs < MOST_DOUBLINGS;
    end_service(broker, depot);
}

/* Checking waits for an idle disk, and for the workers here to have their state. */
static void scrub(struct broker *broker, struct depot *depot)
{
    bool asked = depot->verification != 0;
    uint64_t largest = 0;
    EACH (worker, broker, workers)
        if (!asked && !worker->process.gone && worker->trainee.hello != NULL &&
            worker->trainee.progress.state.plan == 0)
            return;
    EACH (holding, depot_inventory(depot), holdings)
        if (!holding->checked)
            largest = max_u64(largest, max_u64(holding->file.size, 1));
    if (largest > 0 && (asked || broker->plan->base.plan != 0 || broker->config.archive))
        depot_ask(broker, depot, &(struct message){.type = MSG_SCRUB}, largest);
}

/* It looks again and again, unless the volume has made the service hang. */
static void follow_mark(struct broker *broker, struct depot *depot)
{
    struct own_mark *mark = &broker->mark;
    const struct volume_mark *wanted = &broker->guide->mark;
    bool is_wanted = text_is_set(wanted->path) && broker->now_ms < broker->leave_at_ms;
    bool is_over = mark->path != NULL && (!is_wanted || wanted->token != mark->token);
    if (mark->look_at_ms == NEVER) {
        mark->sight = SIGHT_HUNG;
        mark->token = wanted->token;
        mark->seen_at_ms = broker->now_ms;
        return;
    }
    if (!is_over && (!is_wanted || count_requests(depot, MSG_MARK) > 0 ||
                     !broker_is_due(broker, mark->look_at_ms)))
        return;
    if (mark->path == NULL)
        *mark = (struct own_mark){must_format("%s", wanted->path), wanted->token};
    depot_ask(broker, depot,
              &(struct message){
                  MSG_MARK, .mark = {mark->path, mark->token, broker->config.incarnation, is_over}},
              0);
    mark->look_at_ms = broker->now_ms + MARK_LOOK_MS;
    if (is_over) {
        free(mark->path);
        *mark = (struct own_mark){0};
    }
}

static void keep_house(struct broker *broker, struct depot *depot)
{
    const struct guide *guide = broker->guide;
    if (count_requests(depot, MSG_PATROL) == 0 && (depot->verification != guide->verification ||
                                                   broker_is_due(broker, depot->patrol_at_ms))) {
        depot->verification = guide->verification;
        depot->patrol_at_ms = broker->now_ms + PATROL_MS;
        depot_ask(broker, depot, &(struct message){MSG_PATROL, .patrol = {guide->verification}}, 0);
    }
    if ((guide->keep.saves_count > 0 || guide->keep.spoilt.plan != 0) &&
        depot->pruned_for != broker->keep_digest &&
        count_requests(depot, MSG_PRUNE) <= guide->dismissed) {
        depot->pruned_for = broker->keep_digest;
        depot_ask(broker, depot, &(struct message){MSG_PRUNE, .prune = guide->keep}, 0);
    }
    if (depot->kind == DEPOT_NODE)
        follow_mark(broker, depot);
    if (depot->requests == NULL && !guide->dismissed)
        scrub(broker, depot);
}

void depot_on_event(struct broker *broker, const struct broker_event *event)
{
    struct depot *depot = &broker->depots[event->depot];
    if (event->kind == ON_SERVICE_MESSAGE && !depot->dying)
        on_message(broker, depot, event->message);
    if (event->kind == ON_SERVICE_STARTED) {
        depot->pid = event->pid;
        depot->patrol_at_ms = 0;
        /* Its first request must be to look through its folders. */
        if (!depot->dying)
            keep_house(broker, depot);
    }
    if (event->kind == ON_SERVICE_EXITED)
        on_exit_news(broker, depot, event->how);
}

void depot_advance(struct broker *broker, struct depot *depot)
{
    if (depot->kind == DEPOT_VOLUME)
        follow_volume(broker, depot);
    if (!depot->started && (depot->kind == DEPOT_NODE || depot->path != NULL) &&
        broker_is_due(broker, depot->start_at_ms)) {
        depot->started = true;
        outbox_do(broker->outbox, DO_START_SERVICE, depot->kind, depot->path);
    }
    if (depot_is_running(depot))
        keep_house(broker, depot);
    if (depot_is_running(depot) && depot->requests != NULL)
        watch(broker, depot);
}
