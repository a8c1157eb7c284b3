/* Many nodes of one worker in one process, for a real coordinator.
 *
 *     crowd ADDRESS NODES
 *
 * Each has its own connection, and sends heartbeats like a broker whose worker takes a step a
 * second. There are no links between them. On SIGUSR1 the first one's worker dies. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include "common/net/net.h"
#include "common/os/clock.h"
#include "common/os/process.h"
#include "common/util/xalloc.h"

enum { STEP_MS = 1000, EVENTS = 256 };

struct mock_node {
    void *socket;
    char name[16];
    uint64_t incarnation, heartbeats, heartbeat_at_ms;
    uint32_t fenced, plan;
    struct ranking ranking;
    uint64_t rank_table;
    bool admitted, dead;
    struct bytes incoming;
};

static struct {
    struct mock_node *members;
    uint32_t members_count;
    uint64_t job_id, died_at_ms, stepped_at_ms;
    struct state_version state;
    uint32_t freeze, planned;
    /* A thousand brokers would each decode their plan on a machine of their own. */
    struct bytes plan_bytes;
    struct message *plan;
} crowd;

static volatile sig_atomic_t death_is_due;

static void on_signal(int number)
{
    (void)number;
    death_is_due = true;
}

static void send_message(const struct mock_node *member, struct message message)
{
    struct bytes bytes = {0};
    message.envelope = (struct envelope){crowd.job_id, member->incarnation, member->plan};
    if (message_encode(&message, &bytes))
        zmq_send(member->socket, bytes.data, bytes.size, ZMQ_DONTWAIT);
    free(bytes.data);
}

static struct spec spec(void)
{
    return (struct spec){
        .samples = MAX_NODES, .total_steps = UINT32_MAX, .batch_size = MAX_NODES, .micro_batch = 1};
}

static void send_heartbeat(struct mock_node *member)
{
    bool training = member->plan != 0 && !member->dead;
    struct state_version state = training ? crowd.state : (struct state_version){0};
    struct point loss = {state.step, 1, 1};
    struct time_series series_list[] = {{SERIES_LOSS, .points = &loss, 1},
                                        {SERIES_LR, .points = &loss, 1}};
    struct worker_heartbeat worker = {
        .start = 1,
        .pid = 1,
        .state = member->dead ? WORKER_DEAD
                 : training   ? WORKER_TRAINING
                              : WORKER_STARTING,
        .admitted = member->admitted && !member->dead,
        .attached = !member->dead,
        .ready = training,
        .liveness = {.pace_ms = STEP_MS, .slot_ns = 1000000 * (uint64_t)STEP_MS},
        .holds = state,
        .applied = state,
        .step = state.step};
    send_message(
        member,
        (struct message){
            MSG_HEARTBEAT,
            .heartbeat = {++member->heartbeats, member->name, "127.0.0.1:1",
                          .fenced = member->fenced, .plan = member->plan, .head = crowd.state.step,
                          .clock_ms = clock_now_ms(), .progress = {state, 1, 1},
                          .ranking = member->ranking, .rank_table = member->rank_table,
                          .workers = &worker, 1, .storages = &(struct inventory){.scanned = true},
                          1, .metric_batch = {state.step, series_list, COUNT_OF(series_list)},
                          .traffic = {.step_us = 1000 * (uint64_t)STEP_MS}}});
    if (!member->admitted && crowd.job_id != 0)
        send_message(member, (struct message){MSG_APPLICANT, .applicant.spec = spec()});
    member->heartbeat_at_ms = clock_now_ms() + HEARTBEAT_MS;
}

static void on_heartbeat_reply(struct mock_node *member, const struct heartbeat_reply *reply)
{
    bool changed = reply->fence > member->fenced || (!member->admitted && reply->spec_digest != 0);
    member->admitted = reply->spec_digest != 0;
    member->fenced = (uint32_t)max_u64(member->fenced, reply->fence);
    member->ranking = reply->ranking;
    if (reply->rank_table.nodes_count > 0)
        member->rank_table = codec_digest(&rank_table_schema, &reply->rank_table);
    crowd.freeze = (uint32_t)max_u64(crowd.freeze, reply->fence);
    if (changed)
        send_heartbeat(member);
}

static void on_plan(struct mock_node *member, const struct plan *plan)
{
    if (plan->number <= member->plan)
        return;
    member->plan = plan->number;
    if (crowd.state.plan == 0)
        crowd.state = plan->base;
    send_heartbeat(member);
    if (++crowd.planned < crowd.members_count)
        return;
    crowd.planned = 0;
    printf("all have plan %u", plan->number);
    if (crowd.died_at_ms != 0)
        printf(", %" PRIu64 " ms after the death", clock_now_ms() - crowd.died_at_ms);
    puts("");
    fflush(stdout);
}

static void take_message(struct mock_node *member)
{
    struct error error;
    const struct bytes *in = &member->incoming;
    bool known = crowd.plan != NULL && in->size == crowd.plan_bytes.size &&
                 memcmp(in->data, crowd.plan_bytes.data, in->size) == 0;
    struct message *message =
        known ? message_ref(crowd.plan) : or_abort(message_decode(in->data, in->size, &error));
    crowd.job_id = message->envelope.job_id;
    if (message->type == MSG_PLAN && !known) {
        message_unref(crowd.plan);
        crowd.plan = message_ref(message);
        crowd.plan_bytes.size = 0;
        bytes_append(&crowd.plan_bytes, in->data, in->size);
    }
    if (message->type == MSG_HEARTBEAT_REPLY)
        on_heartbeat_reply(member, &message->heartbeat_reply);
    if (message->type == MSG_PLAN)
        on_plan(member, &message->plan);
    message_unref(message);
    member->incoming.size = 0;
}

static void read_all(struct mock_node *member)
{
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    while (zmq_msg_recv(&frame, member->socket, ZMQ_DONTWAIT) >= 0) {
        bytes_append(&member->incoming, zmq_msg_data(&frame), zmq_msg_size(&frame));
        if (!zmq_msg_more(&frame))
            take_message(member);
    }
    zmq_msg_close(&frame);
}

static void connect_all(const char *address, int poller)
{
    void *context = or_abort(zmq_ctx_new());
    struct strbuf endpoint;
    strbuf_set(&endpoint, "tcp://%s", address);
    zmq_ctx_set(context, ZMQ_MAX_SOCKETS, 2 * MAX_NODES);
    EACH (member, &crowd, members) {
        uint64_t number = (uint64_t)(member - crowd.members);
        uint8_t id[1 + sizeof member->incarnation] = {'p'};
        int fd;
        snprintf(member->name, sizeof member->name, "n%u", (unsigned)number);
        member->incarnation = (number + 1) << INCARNATION_START_BITS;
        member->heartbeat_at_ms = clock_now_ms() + number % HEARTBEAT_MS;
        member->socket = or_abort(zmq_socket(context, ZMQ_DEALER));
        memcpy(id + 1, &member->incarnation, sizeof member->incarnation);
        zmq_setsockopt(member->socket, ZMQ_ROUTING_ID, id, sizeof id);
        zmq_connect(member->socket, endpoint.text);
        zmq_getsockopt(member->socket, ZMQ_FD, &fd, &(size_t){sizeof fd});
        epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.ptr = member}});
    }
}

static void advance(uint64_t now_ms)
{
    if (death_is_due && crowd.died_at_ms == 0) {
        crowd.died_at_ms = now_ms;
        crowd.members->dead = true;
        crowd.members->heartbeat_at_ms = 0;
    }
    bool steady =
        crowd.plan != NULL && crowd.plan->plan.number == crowd.freeze && crowd.planned == 0;
    if (steady && crowd.died_at_ms == 0 && now_ms >= crowd.stepped_at_ms + STEP_MS) {
        crowd.state = (struct state_version){crowd.state.step + 1, crowd.freeze};
        crowd.stepped_at_ms = now_ms;
    }
    EACH (member, &crowd, members) {
        if (now_ms < member->heartbeat_at_ms)
            continue;
        send_heartbeat(member);
        read_all(member);
    }
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return EXIT_USAGE;
    int poller = epoll_create1(0);
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    signal(SIGUSR1, on_signal);
    crowd.members_count = (uint32_t)strtoul(argv[2], NULL, 10);
    crowd.members = xcalloc(crowd.members_count, sizeof *crowd.members);
    connect_all(argv[1], poller);
    for (;;) {
        struct epoll_event events[EVENTS];
        for (int i = epoll_wait(poller, events, EVENTS, 1); i-- > 0;)
            read_all(events[i].data.ptr);
        advance(clock_now_ms());
    }
}
