#include "worker/loop/standalone.h"

#include <utlist.h>

enum { ONLY_PLAN = 1 };

static void reply(struct outbox *replies, const struct message *message)
{
    outbox_send(replies, TO_WORKER, 0, message);
}

static void assign(const struct standalone *standalone, const struct spec *spec,
                   struct outbox *replies)
{
    struct assign all = {.state = standalone->state,
                         .plan = ONLY_PLAN,
                         .slots = {0, spec_slots(spec)},
                         .exact = !spec->stream && standalone->exact,
                         .leader = true,
                         .nccl_comm = standalone->nccl_comm,
                         .passes.largest = spec->merges ? spec_slots(spec) : 0,
                         .thawed = standalone->thawed};
    reply(replies, &(struct message){MSG_ASSIGN, .assign = all});
}

static void assign_or_end(const struct standalone *standalone, const struct spec *spec,
                          struct outbox *replies)
{
    uint64_t step = standalone->state.step;
    bool finished =
        step >= spec->total_steps || (standalone->length != 0 && step >= standalone->length);
    if (standalone->stopping || finished)
        reply(replies, &(struct message){
                           MSG_END, .end = {END_COMPLETE, .leader = true, .finished = finished}});
    else
        assign(standalone, spec, replies);
}

static void answer(struct standalone *standalone, const struct spec *spec,
                   const struct message *message, struct outbox *replies)
{
    if (message->type == MSG_STOP)
        standalone->stopping = true;
    standalone->thawed |= message->type == MSG_THAW;
    if (message->type == MSG_THAW)
        assign(standalone, spec, replies);
    if (message->type == MSG_LENGTH)
        standalone->length = message->length.steps;
    if (message->type == MSG_LENGTH && standalone->state.step >= standalone->length)
        assign_or_end(standalone, spec, replies);
    if (message->type == MSG_DRY)
        reply(replies,
              &(struct message){MSG_END, .end = {END_COMPLETE, .leader = true, .finished = true}});
    if (message->type == MSG_RETIRE)
        reply(replies, &(struct message){MSG_END, .end = {END_WITHOUT_STATE,
                                                          .reason = "this worker was preempted"}});
    if (message->type == MSG_PROGRESS)
        standalone->state = message->progress.state;
    if (message->type == MSG_PROGRESS || (message->type == MSG_STOP && message->stop.at != 0 &&
                                          message->stop.at == standalone->state.step))
        assign_or_end(standalone, spec, replies);
    if (message->type == MSG_NCCL_READY) {
        struct nccl_part all = {message->nccl_ready.slots};
        reply(replies, &(struct message){MSG_REDUCE, .reduce = {standalone->nccl_comm, &all, 1}});
    }
    if (message->type == MSG_CONTRIBUTE || message->type == MSG_NCCL_READY) {
        struct state_version parent = message->contribute.state;
        reply(replies,
              &(struct message){
                  MSG_RESULT,
                  .result = {{parent.step + 1, ONLY_PLAN}, parent, message->type == MSG_NCCL_READY},
                  .data = message->data, .rows = message->rows});
    }
}

bool standalone_answer(struct standalone *standalone, struct loop *loop, struct error *error)
{
    struct outbox replies = {0};
    bool ok = true;
    if (!standalone->started)
        reply(&replies, &(struct message){MSG_LOAD, .load = {.version = {0, ONLY_PLAN}}});
    if (!standalone->started && loop->gpu.device != NULL)
        reply(&replies,
              &(struct message){MSG_NCCL_INIT, .nccl_init = {++standalone->nccl_comm, .size = 1}});
    standalone->started = true;
    for (struct action *action; (action = outbox_take(&loop->outbox)) != NULL;
         action_free(action)) {
        struct message *message = action_message(action, error);
        ok = ok && message != NULL;
        if (message != NULL)
            answer(standalone, loop->layout.spec, message, &replies);
        message_unref(message);
    }
    for (struct action *action; (action = outbox_take(&replies)) != NULL; action_free(action)) {
        struct message *message = action_message(action, error);
        ok = ok && message != NULL;
        if (message != NULL)
            DL_APPEND(loop->inbox, message);
    }
    return (ok && !replies.out_of_memory && !loop->outbox.out_of_memory) ||
           FAIL(error, "out of memory");
}
