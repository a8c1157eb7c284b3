/* Tasks: waiting for them, and putting their results in place. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "common/os/clock.h"
#include "worker/api/group.h"

enum {
    /* After a wait this long, the broker is told, so that it can look for a deadlock. */
    STUCK_MS = 300,
    /* Each result that nobody has waited for holds shared memory. */
    MOST_UNCLAIMED = 64,
};

static void set_failure(pace_task *task, pace_status status, const char *error)
{
    task->status = status;
    task->error = strdup(error);
}

void task_answer(pace_task *task, pace_status status, const char *error, struct span result)
{
    task->phase = TASK_ANSWERED;
    task->result = span_ref(result);
    task->connection->unclaimed++;
    if (status != PACE_OK)
        set_failure(task, status, error);
}

static void write_out(const pace_task *task, void *out)
{
    connection_unlock(task->connection);
    if (task->divisor == 0)
        copy_part(out, span_bytes(task->result), task->size, task->size >= STREAM_FROM);
    else
        divide_floats(out, span_bytes(task->result), task->dtype,
                      task->size / dtype_size(task->dtype), task->divisor);
    connection_lock(task->connection);
}

static void place_result(pace_task *task)
{
    struct device *device = task->connection->device;
    struct error error;
    if (task->divisor != 0 && (task->out == NULL || task->on_gpu)) {
        struct span mean;
        if (!pool_take(&task->connection->staging, task->size, &mean, &error)) {
            set_failure(task, PACE_NO_MEMORY, error.text);
            return;
        }
        write_out(task, span_bytes(mean));
        span_drop(&task->result);
        task->result = mean;
    }
    if (task->on_gpu) {
        device_set_stream(device, task->stream);
        device->upload(device, task->out, task->result);
        if (device->failed)
            set_failure(task, PACE_GPU_FAILED, device->error.text);
    } else if (task->out != NULL) {
        write_out(task, task->out);
    }
}

static void claim(pace_task *task)
{
    struct group_connection *connection = task->connection;
    task->phase = TASK_CLAIMED;
    connection->unclaimed--;
    DL_DELETE(connection->tasks, task);
    if (task->status == PACE_OK && task->size > 0)
        place_result(task);
    if (task->out != NULL || task->status != PACE_OK)
        span_drop(&task->result);
    task->phase = TASK_DONE;
    pthread_cond_broadcast(&connection->changed);
}

/* Another thread may be copying its result, which is soon over. */
static void await_claim(pace_task *task)
{
    while (task->phase == TASK_CLAIMED)
        pthread_cond_wait(&task->connection->changed, &task->connection->lock);
}

static uint64_t deadline_after(uint32_t wait_ms)
{
    return wait_ms == 0 ? NEVER : clock_now_ms() + wait_ms;
}

/* Returns when to call it again. If other threads make calls, one of them may still end the wait,
 * so the worker is not stuck. */
static uint64_t tell_if_stuck(struct group_connection *connection, uint64_t id)
{
    uint64_t now_ms = clock_now_ms();
    if (connection->called_by_others || connection->stuck_in == id ||
        gettid() != connection->broker_client.pid)
        return NEVER;
    if (connection->blocked_in != id) {
        connection->blocked_in = id;
        connection->blocked_since_ms = now_ms;
    }
    if (now_ms < connection->blocked_since_ms + STUCK_MS)
        return connection->blocked_since_ms + STUCK_MS;
    connection_send(connection, &(struct message){MSG_STUCK, .stuck = {id}});
    return NEVER;
}

/* After PACE_AGAIN, the caller may do something other than go on waiting. */
static void tell_if_free(struct group_connection *connection, uint64_t id)
{
    if (connection->stuck_in == id && gettid() == connection->broker_client.pid)
        connection_send(connection, &(struct message){MSG_STUCK, .stuck = {0}});
}

pace_status tasks_make_room(pace_group *group)
{
    struct group_connection *connection = group->connection;
    uint64_t deadline_ms = deadline_after(group->wait_ms);
    while (connection->failure == PACE_OK) {
        pace_task *task;
        if (connection->unclaimed >= MOST_UNCLAIMED) {
            DL_SEARCH_SCALAR(connection->tasks, task, phase, TASK_ANSWERED);
            if (task != NULL)
                claim(task);
        } else if (connection->in_flight < MAX_TASKS) {
            return PACE_OK;
        } else if (clock_now_ms() >= deadline_ms) {
            tell_if_free(connection, ANY_TASK);
            return PACE_AGAIN;
        } else {
            uint64_t until_ms = min_u64(deadline_ms, tell_if_stuck(connection, ANY_TASK));
            if (connection->failure == PACE_OK)
                connection_wait(connection, until_ms);
        }
    }
    return GROUP_FAIL(group, connection->failure, "%s", connection->error.text);
}

static void await_answer(pace_task *task, int timeout_ms)
{
    uint64_t deadline_ms =
        timeout_ms < 0 ? deadline_after(task->wait_ms) : clock_now_ms() + (uint64_t)timeout_ms;
    while (task->phase == TASK_IN_FLIGHT) {
        uint64_t until_ms = min_u64(
            deadline_ms, timeout_ms < 0 ? tell_if_stuck(task->connection, task->id) : NEVER);
        if (task->phase != TASK_IN_FLIGHT ||
            (!connection_wait(task->connection, until_ms) && deadline_ms != NEVER) ||
            clock_now_ms() >= deadline_ms)
            return;
    }
}

pace_status pace_task_wait(pace_task *task, int timeout_ms)
{
    if (task == NULL || broker_client_is_forked(&task->connection->broker_client))
        return PACE_INVALID;
    connection_lock(task->connection);
    await_answer(task, timeout_ms);
    if (task->phase == TASK_IN_FLIGHT)
        tell_if_free(task->connection, task->id);
    if (task->phase == TASK_ANSWERED)
        claim(task);
    await_claim(task);
    pace_status status = task->phase == TASK_DONE ? task->status : PACE_AGAIN;
    connection_unlock(task->connection);
    return status;
}

static bool is_done(const pace_task *task)
{
    if (task == NULL || broker_client_is_forked(&task->connection->broker_client))
        return false;
    connection_lock(task->connection);
    bool done = task->phase == TASK_DONE;
    connection_unlock(task->connection);
    return done;
}

const char *pace_task_error(const pace_task *task)
{
    if (task == NULL)
        return "the task is NULL; see pace_group_error() for why it did not start";
    if (broker_client_is_forked(&task->connection->broker_client))
        return "a forked child cannot use its parent's task";
    if (!is_done(task) || task->status == PACE_OK)
        return "";
    return task->error == NULL ? "out of memory" : task->error;
}

const void *pace_task_data(const pace_task *task)
{
    return is_done(task) ? span_bytes(task->result) : NULL;
}

uint32_t pace_task_source(const pace_task *task)
{
    return is_done(task) && task->status == PACE_OK ? task->source : PACE_ANY_RANK;
}

void pace_task_free(pace_task *task)
{
    if (task == NULL || broker_client_is_forked(&task->connection->broker_client))
        return;
    connection_lock(task->connection);
    await_claim(task);
    task->connection->unclaimed -= task->phase == TASK_ANSWERED;
    if (task->phase != TASK_DONE)
        DL_DELETE(task->connection->tasks, task);
    span_drop(&task->result);
    connection_release(task->connection);
    free(task->error);
    free(task);
}
