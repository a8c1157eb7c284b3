/* fuzz-seeds FIRST_SEED COUNT records those runs of the simulator, and stages what they lack. All
 * comes from the real encoders, so the seeds follow any change of the protocol. */
#include <unistd.h>

#include "broker/broker.h"
#include "common/net/net.h"
#include "common/os/channel.h"
#include "tests/fuzz/recorder.h"
#include "tests/fuzz/specimen.h"
#include "tests/support/snapshot.h"

int __real_main(int argc, char **argv);

static struct error error;
static struct pool pool;

/* With data of `size` zeros, as its receiver would get it. */
static struct message *received(struct message message, uint32_t size)
{
    struct arena *arena = or_abort(arena_new());
    struct cue cue = {.data = {size > 0, .zeros = size}};
    cue_set_message(&cue, &message, arena);
    struct message *decoded = or_abort(cue_message(&cue));
    arena_free(arena);
    return decoded;
}

static void stage_messages(void)
{
    record_begin("net", &pool);
    for (enum message_type type = 0; type < MSG_COUNT; type++)
        record_message(&(struct message){type});
    struct message *part = received((struct message){MSG_PART}, 100);
    record_cue(&pool, (struct cue){.who = NET_CONTROL}, &(struct message){MSG_PROBE});
    record_cue(&pool, (struct cue){.who = NET_BULK}, part);
    message_unref(part);
}

static void stage_snapshot(uint32_t shares)
{
    struct state state = {0};
    struct span share;
    specimen_state(&state);
    record_begin("snapshot", &state);
    record_begin("store", &share);
    for (uint32_t i = 0; i < shares && state_snapshot(&state, i, shares, &pool, &share, &error);
         i++) {
        record_data(&state, (struct cue){0}, share);
        record_cue(
            &share, (struct cue){STORE_REQUEST},
            &(struct message){MSG_SNAPSHOT, .snapshot = {.share = i, shares}, .data = share});
        span_drop(&share);
    }
    struct share_file files[MAX_SHARES] = {0};
    record_cue(&share, (struct cue){STORE_REQUEST},
               &(struct message){
                   MSG_WRITE_MANIFEST,
                   .manifest_info = {STORAGE_NODE, {.files = files, shares}, specimen_spec}});
    state_clear(&state);
}

static void stage_rows(void)
{
    struct layout layout;
    struct accumulator accumulator;
    layout_init(&layout, &specimen_spec);
    accumulator_init(&accumulator, &layout);
    record_begin("rows", &layout);
    for (uint32_t first = 0; first < 3; first++) {
        for (uint32_t slot = first; slot < first + 2; slot++) {
            accumulator_begin_pass(&accumulator, (struct range){slot, slot + 1}, &pool, &error);
            specimen_compute(&accumulator, slot);
        }
        struct contribution *contribution =
            or_abort(accumulator_close(&accumulator, &pool, &error));
        record_data(&layout, (struct cue){0}, contribution->rows);
        contribution_free(contribution);
    }
    accumulator_clear(&accumulator);
    layout_clear(&layout);
}

static void lend(struct channel *channel, struct buffer *buffer)
{
    struct outbox outbox = {0};
    outbox_send(&outbox, TO_BROKER, 0, &(struct message){MSG_RESULT, .data = {buffer, 8, 16}});
    channel_send(channel, or_abort(outbox.actions), &error);
    channel_flush(channel, true, &error);
    outbox_clear(&outbox);
}

/* Records what a real channel writes as it returns one loan, makes another and takes that back. */
static void stage_channel(void)
{
    int ends[2];
    uint8_t bytes[1024];
    struct message *messages = NULL;
    expect(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "a socket pair can be made");
    struct channel *near = or_abort(channel_new(ends[0]));
    struct channel *far = or_abort(channel_new(ends[1]));
    struct buffer *buffers[] = {or_abort(buffer_new_shared(64, &error)),
                                or_abort(buffer_new_shared(64, &error))};
    lend(near, buffers[0]);
    channel_receive(far, &messages, &error);
    messages_clear(&messages);
    lend(far, buffers[1]);
    ssize_t size = recv(ends[0], bytes, sizeof bytes, MSG_PEEK | MSG_DONTWAIT);
    record_begin("channel", far);
    record_cue(far, (struct cue){CHANNEL_LEND}, NULL);
    record_data(far, (struct cue){CHANNEL_WRITE, 1},
                (struct span){&(struct buffer){bytes}, 0, size});
    record_cue(far, (struct cue){CHANNEL_RELEASE}, NULL);

    channel_receive(near, &messages, &error);
    messages_clear(&messages);
    channel_flush(near, true, &error);
    channel_receive(far, &messages, &error);
    buffers[1]->retired = true;
    channel_flush(far, true, &error);
    size = recv(ends[0], bytes, sizeof bytes, MSG_DONTWAIT);
    expect(size > 0, "the lender says that it is done with the buffer");
    record_data(far, (struct cue){CHANNEL_WRITE}, (struct span){&(struct buffer){bytes}, 0, size});
    channel_free(near);
    channel_free(far);
    buffer_unref(buffers[0]);
    buffer_unref(buffers[1]);
}

/* Two nodes of one worker each, whose incarnations are 1 and 2. */
struct pair {
    struct broker *brokers[2];
    struct outbox outbox;
};

static void tell_one(struct pair *pair, uint32_t index, enum broker_event_kind kind,
                     struct message message, uint32_t size)
{
    message.envelope.job_id = 1;
    struct broker_event event = {kind, .role = CHANNEL_GROUP, .message = received(message, size)};
    broker_step(pair->brokers[index], &event);
    message_unref(event.message);
    for (struct action *action; (action = outbox_take(&pair->outbox)) != NULL;
         action_free(action)) {
        if (action->kind != TO_PEER)
            continue;
        event = (struct broker_event){ON_PEER_MESSAGE, .message = action_message(action, &error)};
        broker_step(pair->brokers[action->target - 1], &event);
        message_unref(event.message);
    }
}

static void tell_both(struct pair *pair, enum broker_event_kind kind, struct message message)
{
    tell_one(pair, 0, kind, message, 0);
    tell_one(pair, 1, kind, message, 0);
}

static void submit(struct pair *pair, uint32_t rank, uint64_t task, struct call call)
{
    tell_one(pair, rank, ON_WORKER_MESSAGE, (struct message){MSG_SUBMIT, .submit = {1, task, call}},
             (uint32_t)call_input_size(&call, rank, 2));
}

static void stage_operations(struct pair *pair)
{
    uint64_t counts[] = {3, 3};
    tell_both(pair, ON_WORKER_MESSAGE, (struct message){MSG_HELLO, .hello.role = CHANNEL_GROUP});
    tell_both(pair, ON_WORKER_MESSAGE,
              (struct message){MSG_OPEN, .open = {1, 2, (uint64_t[]){0, 1}, 2}});
    for (enum verb verb = 0; verb < VERB_SEND; verb++) {
        struct call call = {verb, .count = verb == VERB_REDUCE ? 50 * KIB : 16};
        if (verb == VERB_ALLTOALL)
            call = (struct call){verb, .gives = counts, counts, 2, 2};
        submit(pair, 0, verb + 1, call);
        submit(pair, 1, verb + 1, call);
    }
    submit(pair, 0, 20, (struct call){VERB_SEND, .count = 4, .peer = 1});
    submit(pair, 1, 20, (struct call){VERB_RECEIVE, .count = 4, .peer = ANY_RANK});
    submit(pair, 0, 21, (struct call){VERB_SEND, .peer = 1});
    submit(pair, 1, 21, (struct call){VERB_BARRIER});
    tell_both(pair, ON_WORKER_MESSAGE, (struct message){MSG_STUCK, .stuck = {21}});
    tell_both(pair, ON_WORKER_MESSAGE, (struct message){MSG_CLOSE, .close = {1}});
}

static void stage_groups(void)
{
    struct reducer reducer = reducer_inline();
    struct pair pair = {0};
    struct plan_worker worker = {0};
    struct plan_node nodes[2];
    struct rank_table_node seats[] = {{"a", "", 1, {0, 1}}, {"b", "", 2, {1, 2}}};
    for (uint32_t i = 0; i < 2; i++) {
        pair.brokers[i] = broker_new(
            &(struct broker_config){
                .name = "node", .incarnation = i + 1, .workers = 1, .reducer = &reducer},
            &pair.outbox);
        nodes[i] = (struct plan_node){.incarnation = i + 1, .workers = &worker, .workers_count = 1};
        struct heartbeat_reply heartbeat_reply = {
            .fence = 1, .ranking = {seats[i].ranks, 2}, .rank_table = {0, 2, .nodes = seats, 2}};
        tell_one(&pair, i, ON_COORD_MESSAGE,
                 (struct message){MSG_HEARTBEAT_REPLY, .heartbeat_reply = heartbeat_reply}, 0);
    }
    tell_both(&pair, ON_COORD_MESSAGE,
              (struct message){MSG_PLAN, .plan = {.number = 1, .nodes = nodes, .nodes_count = 2}});
    stage_operations(&pair);
    tell_both(&pair, ON_COORD_MESSAGE,
              (struct message){MSG_HEARTBEAT_REPLY, .heartbeat_reply.generation.number = 1});
    broker_free(pair.brokers[0]);
    broker_free(pair.brokers[1]);
}

int __wrap_main(int argc, char **argv)
{
    int status = __real_main(argc, argv);
    stage_messages();
    stage_snapshot(1);
    stage_snapshot(3);
    stage_rows();
    stage_channel();
    stage_groups();
    record_finish();
    pool_clear(&pool);
    return status;
}
