/* A group, when its turn on the stream has come: its faults, and what it leaves behind. */
#include <signal.h>

#include "tests/gpu_double/nccl/internals.h"

/* The peers have heard nothing of the group yet, so none of them can finish it. */
static bool survives_cues(struct group *group)
{
    if (fault_fires("NCCL_KILL", group->number))
        raise(SIGKILL);
    if (fault_fires("NCCL_STOP", group->number))
        raise(SIGSTOP);
    if (fault_fires("NCCL_STALL", group->number)) {
        wires_await_abort(group);
        return false;
    }
    if (fault_fires("NCCL_ERROR", group->number)) {
        set_last_error("socketProgress: connection reset by peer");
        group->comm->error = ncclSystemError;
        wires_await_abort(group);
        wires_give_up(group->comm, group_peers(group));
        return false;
    }
    return true;
}

static void count_calls(const struct group *group)
{
    for (size_t i = 0; i < group->count; i++) {
        enum kind kind = group->calls[i].signature.kind;
        if (kind == KIND_ALLREDUCE || kind == KIND_SEND)
            counter_add(kind == KIND_SEND ? COUNTER_SENDS : COUNTER_ALLREDUCES, 1);
    }
    counter_add(COUNTER_GROUPS, 1);
}

static void spoil_outputs(const struct group *group)
{
    for (const struct call *call = group->calls; call < group->calls + group->count; call++)
        if (output_size(call, group->comm) > 0)
            fill_with_garbage(call->out, output_size(call, group->comm));
}

void group_run(void *argument, const atomic_bool *faulted)
{
    struct group *group = argument;
    group->faulted = faulted;
    if (survives_cues(group) && group_match(group) && group_move_data(group) &&
        group->deserters == 0)
        count_calls(group);
    else
        spoil_outputs(group);
    comm_release(group->comm);
}
