/* The public calls that start a group's operations. */
#include <stdlib.h>
#include <unistd.h>
#include <utlist.h>

#include "worker/api/group.h"

struct request {
    struct call call;
    const void *in;
    void *out;
    pace_op op;
};

static bool translate(struct request *request, struct error *error)
{
    static const enum reduce_op ops[] = {
        [PACE_SUM] = REDUCE_SUM, [PACE_MEAN] = REDUCE_SUM,        [PACE_MIN] = REDUCE_MIN,
        [PACE_MAX] = REDUCE_MAX, [PACE_PRODUCT] = REDUCE_PRODUCT, [PACE_AND] = REDUCE_AND,
        [PACE_OR] = REDUCE_OR,   [PACE_XOR] = REDUCE_XOR};
    if ((unsigned)request->call.dtype >= DTYPE_COUNT || (unsigned)request->op >= COUNT_OF(ops))
        return FAIL(error, "the type or the reduction is none of paceline.h's");
    request->call.op = ops[request->op];
    request->call.mean = request->op == PACE_MEAN;
    /* Complex numbers are added part by part. */
    enum dtype real = dtype_real(request->call.dtype);
    if (real != request->call.dtype && call_is_reduction(&request->call) &&
        request->call.op == REDUCE_SUM) {
        request->call.dtype = real;
        request->call.count = 2 * min_u64(request->call.count, MAX_BYTES);
    }
    return true;
}

static bool is_on_gpu(const pace_group *group, const void *address)
{
    struct device *device = group->connection->device;
    return group->gpu >= 0 && address != NULL && device->holds(device, address);
}

static struct span find_in_buffers(const struct group_connection *connection, const void *in,
                                   size_t size)
{
    const pace_buffer *buffer;
    DL_FOREACH (connection->buffers, buffer) {
        uintptr_t offset = (uintptr_t)in - (uintptr_t)span_bytes(buffer->span);
        if (offset <= buffer->span.size && size <= buffer->span.size - offset)
            return span_slice(buffer->span, offset, size);
    }
    return (struct span){0};
}

/* Gives the input as shared memory, with a reference. */
static pace_status stage(pace_group *group, const void *in, size_t size, struct span *staged)
{
    struct group_connection *connection = group->connection;
    if (size == 0)
        return PACE_OK;
    /* Without a broker the input becomes the result, which must not change with the user's
     * buffer. */
    if (connection->broker_client.channel != NULL)
        *staged = span_ref(find_in_buffers(connection, in, size));
    if (staged->buffer != NULL)
        return PACE_OK;
    if (!pool_take(&connection->staging, size, staged, &group->error))
        return PACE_NO_MEMORY;
    if (is_on_gpu(group, in)) {
        device_set_stream(connection->device, group->stream);
        connection->device->copy_to_host(connection->device, *staged, in, 0);
        return PACE_OK;
    }
    connection_unlock(connection);
    copy_part(span_bytes(*staged), in, size, size >= STREAM_FROM);
    connection_lock(connection);
    return PACE_OK;
}

static void launch(const pace_group *group, const struct call *call, struct span input,
                   pace_task *task)
{
    struct group_connection *connection = group->connection;
    task->id = ++connection->tasks_made;
    connection->references++;
    connection->called_by_others |= gettid() != connection->broker_client.pid;
    DL_APPEND(connection->tasks, task);
    if (connection->broker_client.channel == NULL) {
        task_answer(task, PACE_OK, NULL, task->size == 0 ? (struct span){0} : input);
        return;
    }
    connection->in_flight++;
    connection_send(
        connection,
        &(struct message){MSG_SUBMIT, .submit = {group->handle, task->id, *call}, .data = input});
}

static pace_status start_locked(pace_group *group, const struct request *request, pace_task *task)
{
    struct group_connection *connection = group->connection;
    const struct call *call = &request->call;
    struct span input = {0};
    pace_status status = group_open_gpu(group);
    connection_trim(connection);
    if (status == PACE_OK)
        status = stage(group, request->in, call_input_size(call, group->rank, group->size), &input);
    if (status == PACE_OK) {
        task->on_gpu = task->size > 0 && is_on_gpu(group, request->out);
        status = tasks_make_room(group);
    }
    if (status == PACE_OK && group->gpu >= 0 && connection->device->failed)
        status =
            GROUP_FAIL(group, connection->device->out_of_memory ? PACE_NO_MEMORY : PACE_GPU_FAILED,
                       "%s", connection->device->error.text);
    if (status == PACE_OK)
        launch(group, call, input, task);
    span_drop(&input);
    return status;
}

static pace_status start(pace_group *group, struct request request, pace_task **task)
{
    const struct call *call = &request.call;
    pace_status status = group_check(group);
    if (task != NULL)
        *task = NULL;
    if (status != PACE_OK)
        return status;
    if (!translate(&request, &group->error) ||
        !call_check(call, group->rank, group->size, &group->error))
        return PACE_INVALID;
    if (task == NULL || (request.in == NULL && call_input_size(call, group->rank, group->size) > 0))
        return GROUP_FAIL(group, PACE_INVALID, "the input or the place for the task is NULL");
    pace_task *made = malloc(sizeof *made);
    if (made == NULL)
        return GROUP_FAIL(group, PACE_NO_MEMORY, "out of memory");
    *made = (pace_task){.connection = group->connection,
                        .wait_ms = group->wait_ms,
                        .out = request.out,
                        .size = call_result_size(call, group->rank, group->size),
                        .stream = group->stream,
                        .dtype = call->dtype,
                        .divisor = call->mean ? group->size : 0};
    connection_lock(group->connection);
    status = start_locked(group, &request, made);
    connection_unlock(group->connection);
    if (status == PACE_OK)
        *task = made;
    else
        free(made);
    return status;
}

static struct call call_of(enum verb verb, size_t count, pace_dtype dtype, uint32_t peer)
{
    return (struct call){verb, (enum dtype)dtype, .count = count, .peer = peer};
}

pace_status pace_allreduce(pace_group *group, const void *in, void *out, size_t count,
                           pace_dtype dtype, pace_op op, pace_task **task)
{
    return start(group, (struct request){call_of(VERB_ALLREDUCE, count, dtype, 0), in, out, op},
                 task);
}

pace_status pace_reduce(pace_group *group, const void *in, void *out, size_t count,
                        pace_dtype dtype, pace_op op, uint32_t root, pace_task **task)
{
    return start(group, (struct request){call_of(VERB_REDUCE, count, dtype, root), in, out, op},
                 task);
}

pace_status pace_reduce_scatter(pace_group *group, const void *in, void *out, size_t count,
                                pace_dtype dtype, pace_op op, pace_task **task)
{
    return start(
        group, (struct request){call_of(VERB_REDUCE_SCATTER, count, dtype, 0), in, out, op}, task);
}

pace_status pace_broadcast(pace_group *group, void *data, size_t count, pace_dtype dtype,
                           uint32_t root, pace_task **task)
{
    return start(group, (struct request){call_of(VERB_BROADCAST, count, dtype, root), data, data},
                 task);
}

pace_status pace_allgather(pace_group *group, const void *in, void *out, size_t count,
                           pace_dtype dtype, pace_task **task)
{
    return start(group, (struct request){call_of(VERB_ALLGATHER, count, dtype, 0), in, out}, task);
}

pace_status pace_gather(pace_group *group, const void *in, void *out, size_t count,
                        pace_dtype dtype, uint32_t root, pace_task **task)
{
    return start(group, (struct request){call_of(VERB_GATHER, count, dtype, root), in, out}, task);
}

pace_status pace_scatter(pace_group *group, const void *in, void *out, size_t count,
                         pace_dtype dtype, uint32_t root, pace_task **task)
{
    return start(group, (struct request){call_of(VERB_SCATTER, count, dtype, root), in, out}, task);
}

pace_status pace_alltoallv(pace_group *group, const void *in, const uint64_t *in_counts, void *out,
                           const uint64_t *out_counts, pace_dtype dtype, pace_task **task)
{
    struct call call = call_of(VERB_ALLTOALL, 0, dtype, 0);
    call.gives = (uint64_t *)in_counts;
    call.takes = (uint64_t *)out_counts;
    call.gives_count = in_counts == NULL ? 0 : pace_group_size(group);
    call.takes_count = out_counts == NULL ? 0 : pace_group_size(group);
    return start(group, (struct request){call, in, out}, task);
}

pace_status pace_alltoall(pace_group *group, const void *in, void *out, size_t count,
                          pace_dtype dtype, pace_task **task)
{
    pace_status status = group_check(group);
    if (task != NULL)
        *task = NULL;
    if (status != PACE_OK)
        return status;
    uint64_t *counts = malloc(group->size * sizeof *counts);
    if (counts == NULL)
        return GROUP_FAIL(group, PACE_NO_MEMORY, "out of memory");
    for (uint32_t rank = 0; rank < group->size; rank++)
        counts[rank] = count;
    status = pace_alltoallv(group, in, counts, out, counts, dtype, task);
    free(counts);
    return status;
}

pace_status pace_barrier(pace_group *group, pace_task **task)
{
    return start(group, (struct request){.call.verb = VERB_BARRIER}, task);
}

pace_status pace_send(pace_group *group, const void *in, size_t count, pace_dtype dtype,
                      uint32_t to, uint32_t tag, pace_task **task)
{
    struct request request = {call_of(VERB_SEND, count, dtype, to), in};
    request.call.tag = tag;
    return start(group, request, task);
}

pace_status pace_receive(pace_group *group, void *out, size_t count, pace_dtype dtype,
                         uint32_t from, uint32_t tag, pace_task **task)
{
    struct request request = {call_of(VERB_RECEIVE, count, dtype, from), .out = out};
    request.call.tag = tag;
    return start(group, request, task);
}
