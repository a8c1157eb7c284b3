#include "broker/workers/session.h"

#include <string.h>

#include "broker/workers/liveness.h"
#include "broker/workers/map_proxy.h"
#include "broker/workers/metrics.h"
#include "broker/workers/supervisor.h"
#include "common/util/assert.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    /* The heartbeat waits this long after a channel closes, since the process's exit usually
     * follows and explains it. */
    EXIT_WAIT_MS = 20,
    /* The broker needs memory for this many contributions, besides one for each worker. */
    BROKER_BUDGET = 4,
};

void session_end(struct broker *broker, struct worker *worker, enum ending ending,
                 const char *reason)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_END, .end = {ending, planned != NULL && planned->leader,
                                                   reason, broker->plan->outcome == JOB_FINISHED}});
    worker->session.ended = true;
    worker->completed = ending == END_COMPLETE;
    worker->led = worker->completed && planned != NULL && planned->leader;
    heartbeat_soon(broker);
}

void session_refuse(struct broker *broker, struct worker *worker, const char *reason)
{
    session_end(broker, worker, END_REFUSED, reason);
    worker->process.refused = true;
    xreplace(&worker->process.error, "%s was refused: %s", worker->name, reason);
    broker_add_event(broker, EVENT_WORKER_REFUSED, worker, "%s", worker->process.error);
}

struct applicant session_applicant(const struct session *session)
{
    return (struct applicant){session->hello->hello.spec, session->hello->hello.description};
}

void sessions_on_acceptance(struct broker *broker, struct acceptance acceptance)
{
    EACH (worker, broker, workers)
        if (worker->session.hello != NULL && worker->session.applicant_digest == acceptance.digest)
            worker->acceptance = acceptance;
}

void sessions_on_refusal(struct broker *broker, const struct refusal *refusal)
{
    EACH (worker, broker, workers)
        if (worker->session.hello != NULL && !worker->session.admitted && !worker->session.ended &&
            worker->session.applicant_digest == refusal->digest)
            session_refuse(broker, worker, refusal->reason);
}

/* Refusing a worker now is better than having the kernel kill it again and again. */
static bool fits_in_memory(const struct broker *broker, const struct hello *hello,
                           struct error *error)
{
    uint64_t gradients = 0;
    uint64_t state = min_u64(hello->state_size, MAX_BYTES);
    EACH (segment, &hello->spec, segments)
        gradients += segment_dense_size(segment);
    uint32_t copies = broker->workers_count + BROKER_BUDGET;
    /* The extra state is for a save or a joiner. */
    uint32_t states = 1 + (hello->on_gpu ? 0 : broker->workers_count);
    return broker->config.memory == 0 ||
           gradients * copies + state * states <= broker->config.memory ||
           FAIL(error,
                "its gradients have %" PRIu64 " MiB and its state %" PRIu64
                " MiB, and a node with %u worker%s needs %u times the one and %u times the other, "
                "but %s has %" PRIu64 " MiB of memory; give it more memory or fewer workers",
                gradients / MIB, state / MIB, broker->workers_count, plural(broker->workers_count),
                copies, states, broker->config.name, broker->config.memory / MIB);
}

static bool has_own_world_size(const struct worker *worker, const struct spec *spec,
                               struct error *error)
{
    return !spec->stream || spec->ranks == worker->process.world_size ||
           FAIL(error, "it has changed " ENV_WORLD_SIZE "; leave that as Paceline has set it");
}

void session_open(struct broker *broker, struct worker *worker, const struct mode_ops *mode,
                  struct message *message)
{
    struct error error;
    worker->start++;
    worker->session.hello = message_ref(message);
    worker->session.mode = mode;
    worker->session.digest = codec_digest(&spec_schema, &message->hello.spec);
    struct applicant applicant = session_applicant(&worker->session);
    worker->session.applicant_digest = codec_digest(&applicant_schema, &applicant);
    if (!spec_check(&message->hello.spec, &error) ||
        !has_own_world_size(worker, &message->hello.spec, &error) ||
        !fits_in_memory(broker, &message->hello, &error))
        session_refuse(broker, worker, error.text);
    heartbeat_soon(broker);
}

static struct position read_progress_word(const struct message *hello)
{
    if (hello == NULL || hello->data.size != sizeof(struct progress_word) ||
        hello->data.offset != 0)
        return (struct position){0};
    const struct progress_word *progress_word = (const void *)span_bytes(hello->data);
    bool in_step = progress_word->in_step != 0;
    return (struct position){in_step,
                             in_step && progress_word->in_slot != 0,
                             progress_word->step,
                             {progress_word->first_slot, progress_word->end_slot}};
}

static struct state_version own_state(const struct worker *worker)
{
    const struct session *session = &worker->session;
    return session_uses_servers(session) ? session->ps_client.weights.newest
                                         : session->progress.state;
}

/* The end outlasts a restart, until the new worker shows that it has more batches. */
struct stream_end session_stream_end(const struct worker *worker)
{
    const struct session *session = &worker->session;
    if (session->dry)
        return (struct stream_end){true, session->dry_at};
    if (session->departing)
        return (struct stream_end){true, own_state(worker)};
    return session_is_active(session) || (session->admitted && worker->process.has_stepped)
               ? (struct stream_end){0}
               : worker->process.stream_end;
}

void session_close(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    if (session->mode != NULL)
        session->mode->on_session_close(broker, worker);
    if (session->admitted) {
        session->ended = true;
        worker->process.stream_end = session_stream_end(worker);
        worker->process.left_state = own_state(worker);
    }
    worker->process.last_seen = read_progress_word(session->hello);
    map_proxy_forget(worker);
    message_unref(session->hello);
    memset(session, 0, sizeof *session);
    heartbeat_by(broker, broker->now_ms + EXIT_WAIT_MS);
}

void session_on_stop(struct broker *broker, struct worker *worker, struct stop stop)
{
    worker->session.stop = stop;
    heartbeat_soon(broker);
}

void session_on_thaw(struct broker *broker, struct worker *worker)
{
    worker->session.thaws = true;
    heartbeat_soon(broker);
}

void session_on_length(struct broker *broker, struct worker *worker, struct length length)
{
    worker->session.length = length.steps;
    heartbeat_soon(broker);
}

void session_on_dry(struct broker *broker, struct worker *worker, struct state_version at)
{
    worker->session.dry_at = session_uses_servers(&worker->session) ? own_state(worker) : at;
    worker->session.dry = true;
    heartbeat_soon(broker);
}

bool session_on_retire(struct broker *broker, struct worker *worker, struct retire retire)
{
    bool departs = retire.for_good && !worker->session.departing;
    worker->session.retiring = true;
    worker->session.departing |= departs;
    heartbeat_soon(broker);
    return departs;
}

void session_on_leave(struct broker *broker, struct worker *worker, struct leave leave)
{
    worker->session.away = leave.away;
    map_proxy_forget(worker);
    heartbeat_soon(broker);
}

void session_on_progress(struct broker *broker, struct worker *worker, struct progress progress)
{
    worker->process.has_stepped |= worker->session.progress.state.plan != 0 &&
                                   progress_step(&progress) > worker->process.lowest_head;
    worker->process.step = progress_step(&progress);
    worker->session.progress = progress;
    bool is_further = progress_step(&progress) > progress_step(&broker->progress);
    if (!(is_further || progress.state.step > broker->progress.state.step) ||
        !lineage_contains(&broker->plan->lineage, progress.state))
        return;
    broker_set_progress(broker, progress);
    if (is_further && !worker->session.mode->has_servers)
        metrics_on_progress(broker);
}

void session_on_commit(struct broker *broker, struct worker *worker, uint64_t batch,
                       struct progress progress)
{
    worker->process.has_stepped = true;
    worker->process.step = batch + 1;
    worker->process.commits++;
    broker_set_progress(broker, progress);
    metrics_on_progress(broker);
}

void sessions_on_plan(struct broker *broker)
{
    EACH (worker, broker, workers) {
        const struct plan_worker *planned = broker_planned(broker, worker);
        if (planned != NULL && planned->given_up && !worker->session.ended)
            session_refuse(
                broker, worker,
                "its state has twice differed from the other workers'; check its machine's "
                "memory and processors");
        worker->process.lowest_head = min_u64(worker->process.lowest_head, broker->head);
    }
}

/* Two empty descriptions need no comparison. */
static bool is_accepted(const struct broker *broker, const struct worker *worker)
{
    return (worker->acceptance.digest == worker->session.applicant_digest &&
            worker->acceptance.coordinator == broker->last_reply->coordinator) ||
           (worker->session.hello->hello.description.settings_count == 0 &&
            !broker->last_reply->has_settings);
}

bool session_admit(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    if (session->admitted || session->ended || session->digest != broker->last_reply->spec_digest ||
        !is_accepted(broker, worker))
        return false;
    session->admitted = worker->process.was_admitted = true;
    worker->process.startup_ms = broker->now_ms - worker->process.started_at_ms;
    /* Such a worker retires at once: the coordinator has the last retiring worker save, and then
     * releases it. */
    session->retiring |= worker->process.only_saves;
    message_unref(broker->supervision.admitted_hello);
    broker->supervision.admitted_hello = message_ref(session->hello);
    heartbeat_soon(broker);
    return true;
}

void sessions_forget_job(struct broker *broker)
{
    message_unref(broker->supervision.admitted_hello);
    broker->supervision.admitted_hello = NULL;
    EACH (worker, broker, workers)
        if (worker->session.admitted)
            supervisor_restart(broker, worker);
}

/* A retiring worker may go once the plan releases it. It may go sooner only if it has nothing to
 * save, or can no longer save it. */
static bool may_retire(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    bool may_have_to_save = worker->session.replica.holds.plan != 0 ||
                            (worker->session.admitted && plan_has_servers(broker->plan));
    return (planned != NULL && planned->released) || !may_have_to_save ||
           worker->process.told_to_end ||
           (worker->session.departing && job_has_ended(broker->plan->outcome));
}

static void send_commands(struct broker *broker, struct worker *worker)
{
    if (broker->plan->outcome == JOB_FAILED) {
        session_end(broker, worker, END_FAILED, "the job has failed; `paceline events` says why");
    } else if (worker->session.retiring && may_retire(broker, worker)) {
        session_end(broker, worker, END_WITHOUT_STATE,
                    worker->process.only_saves
                        ? "this worker was started only to save the servers' state"
                        : "this worker was preempted");
        worker->process.released = !worker->session.departing;
    } else if (worker->session.admitted && !broker_is_fenced(broker)) {
        worker->session.mode->send_commands(broker, worker);
    }
}

void session_advance(struct broker *broker, struct worker *worker)
{
    ASSERT(worker->session.mode != NULL);
    if (!worker->session.ended)
        send_commands(broker, worker);
    map_proxy_advance(broker, worker);
    liveness_track(broker, worker);
}
