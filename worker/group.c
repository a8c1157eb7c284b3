/* The public calls for sums across all workers. */
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "common/clock.h"
#include "worker/uplink.h"

struct pace_buffer {
    struct buffer *buffer;
    size_t size;
    pid_t pid;
};

struct pace_task {
    pace_group *group;
    uint64_t sequence;
    size_t size;
    bool done;
    struct message *answer; /* NULL when running alone. */
    struct span result;
    pace_task *prev, *next;
};

struct pace_group {
    struct uplink uplink;
    struct rank rank; /* Its size is 0 until the group has formed. */
    uint64_t submitted;
    bool in_flight[MAX_TASKS]; /* By sequence number, modulo the size. */
    pace_task *tasks;
    pace_status failure; /* The connection's, which is final. */
    struct error error;
};

#define GROUP_FAIL(group, status, ...) (error_set(&(group)->error, __VA_ARGS__), (status))

static pace_status check(pace_group *group)
{
    if (group == NULL)
        return PACE_INVALID;
    if (uplink_is_forked(&group->uplink))
        return GROUP_FAIL(group, PACE_INVALID, "a forked child cannot use its parent's group");
    return group->failure;
}

pace_status pace_group_new(pace_group **group)
{
    if (group == NULL)
        return PACE_INVALID;
    pace_group *made = *group = calloc(1, sizeof *made);
    if (made == NULL)
        return PACE_NO_MEMORY;
    made->failure = uplink_init(&made->uplink, &made->error);
    if (made->failure == PACE_OK)
        made->failure = uplink_connect(
            &made->uplink, (struct message){MSG_HELLO, .hello.role = LINK_GROUP}, &made->error);
    if (made->failure == PACE_OK && made->uplink.channel == NULL)
        made->rank.size = 1;
    return made->failure;
}

void pace_group_free(pace_group *group)
{
    if (group == NULL || uplink_is_forked(&group->uplink))
        return;
    uplink_clear(&group->uplink);
    free(group);
}

const char *pace_group_error(const pace_group *group)
{
    return group == NULL ? "there is no group: memory ran out, or it is NULL" : group->error.text;
}

uint32_t pace_group_rank(const pace_group *group)
{
    return group == NULL ? 0 : group->rank.rank;
}

uint32_t pace_group_size(const pace_group *group)
{
    return group == NULL ? 0 : group->rank.size;
}

static void take_message(pace_group *group, struct message *message)
{
    pace_task *task;
    if (message->type == MSG_RANK)
        group->rank = message->rank;
    if (message->type == MSG_END)
        group->failure = GROUP_FAIL(group, PACE_FAILED, "%s", message->end.reason);
    if (message->type != MSG_DONE)
        return;
    group->in_flight[message->done.sequence % MAX_TASKS] = false;
    DL_SEARCH_SCALAR(group->tasks, task, sequence, message->done.sequence);
    if (task == NULL || task->done)
        return;
    task->done = true;
    task->answer = message_ref(message);
    if (message->data.size == task->size)
        task->result = span_ref(message->data);
}

static pace_status wait_until(pace_group *group, uint64_t deadline_ms)
{
    struct message *inbox = NULL;
    struct message *message;
    pace_status status = uplink_wait(&group->uplink, deadline_ms, &inbox, &group->error);
    if (status < 0)
        group->failure = status;
    DL_FOREACH (inbox, message)
        take_message(group, message);
    messages_clear(&inbox);
    return group->failure != PACE_OK ? group->failure : status;
}

static uint64_t deadline_after(int timeout_ms)
{
    return timeout_ms < 0 ? NEVER : clock_now_ms() + (uint64_t)timeout_ms;
}

pace_status pace_group_join(pace_group *group, int timeout_ms)
{
    uint64_t deadline = deadline_after(timeout_ms);
    pace_status status = check(group);
    while (status == PACE_OK && group->rank.size == 0)
        status = wait_until(group, deadline);
    return status;
}

pace_status pace_buffer_new(pace_group *group, size_t bytes, pace_buffer **buffer)
{
    pace_status status = check(group);
    if (status != PACE_OK)
        return status;
    if (buffer == NULL)
        return GROUP_FAIL(group, PACE_INVALID, "the place for the new buffer is NULL");
    struct buffer *shared = buffer_new_shared(bytes, &group->error);
    if (shared == NULL)
        return PACE_NO_MEMORY;
    if ((*buffer = malloc(sizeof **buffer)) == NULL) {
        buffer_unref(shared);
        return GROUP_FAIL(group, PACE_NO_MEMORY, "out of memory");
    }
    **buffer = (pace_buffer){shared, bytes, group->uplink.pid};
    return PACE_OK;
}

void *pace_buffer_data(pace_buffer *buffer)
{
    return buffer == NULL ? NULL : buffer->buffer->bytes;
}

void pace_buffer_free(pace_buffer *buffer)
{
    if (buffer == NULL || uplink_is_forked(&(struct uplink){.pid = buffer->pid}))
        return;
    buffer->buffer->retired = true;
    buffer_unref(buffer->buffer);
    free(buffer);
}

static pace_status submit(pace_task *task, struct span data, enum dtype dtype)
{
    pace_group *group = task->group;
    if (group->uplink.channel == NULL) {
        task->result = (struct span){buffer_new_private(data.size), 0, data.size};
        if (task->result.buffer == NULL)
            return GROUP_FAIL(group, PACE_NO_MEMORY, "out of memory");
        memcpy(span_bytes(task->result), span_bytes(data), data.size);
        task->done = true;
        return PACE_OK;
    }
    struct outbox outbox = {0};
    outbox_send(
        &outbox, TO_BROKER, 0,
        &(struct message){MSG_SUBMIT, .submit = {task->sequence, dtype, REDUCE_SUM}, .data = data});
    group->in_flight[task->sequence % MAX_TASKS] = true;
    return group->failure = uplink_send(&group->uplink, &outbox, true, &group->error);
}

pace_status pace_allreduce(pace_group *group, pace_buffer *buffer, size_t count, pace_dtype dtype,
                           pace_op op, pace_task **task)
{
    pace_status status = check(group);
    if (status != PACE_OK)
        return status;
    if (group->rank.size == 0)
        return GROUP_FAIL(group, PACE_INVALID, "the group has not formed; call pace_group_join()");
    if (buffer == NULL || task == NULL)
        return GROUP_FAIL(group, PACE_INVALID, "the buffer or the place for the task is NULL");
    if (op != PACE_SUM || !dtype_is_float((enum dtype)dtype))
        return GROUP_FAIL(group, PACE_INVALID, "only sums of F32, F64, F16 and BF16 are supported");
    size_t width = dtype_size((enum dtype)dtype);
    if (count > buffer->size / width)
        return GROUP_FAIL(group, PACE_INVALID, "%zu elements do not fit in a buffer of %zu bytes",
                          count, buffer->size);
    if (group->in_flight[group->submitted % MAX_TASKS])
        return GROUP_FAIL(group, PACE_INVALID, "%d tasks are in flight; wait for the oldest first",
                          MAX_TASKS);
    pace_task *made = malloc(sizeof *made);
    if (made == NULL)
        return GROUP_FAIL(group, PACE_NO_MEMORY, "out of memory");
    *made = (pace_task){.group = group, .sequence = group->submitted, .size = count * width};
    status = submit(made, (struct span){buffer->buffer, 0, made->size}, (enum dtype)dtype);
    if (status != PACE_OK) {
        free(made);
        return status;
    }
    group->submitted++;
    DL_APPEND(group->tasks, made);
    *task = made;
    return PACE_OK;
}

pace_status pace_task_wait(pace_task *task, int timeout_ms)
{
    if (task == NULL)
        return PACE_INVALID;
    uint64_t deadline = deadline_after(timeout_ms);
    pace_status status = check(task->group);
    while (status == PACE_OK && !task->done)
        status = wait_until(task->group, deadline);
    if (!task->done || status == PACE_INVALID)
        return status;
    if (task->result.buffer == NULL)
        return GROUP_FAIL(task->group, PACE_FAILED, "%s", task->answer->done.error);
    return PACE_OK;
}

const void *pace_task_data(const pace_task *task)
{
    return task == NULL ? NULL : span_bytes(task->result);
}

void pace_task_free(pace_task *task)
{
    if (task == NULL || uplink_is_forked(&task->group->uplink))
        return;
    DL_DELETE(task->group->tasks, task);
    message_unref(task->answer);
    span_drop(&task->result);
    free(task);
}
