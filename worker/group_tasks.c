/* Tasks: waiting for them, and putting their results in place. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "common/clock.h"
#include "worker/group.h"

enum {
    /* A wait of this length may be for a rank that waits for us. The broker finds out. */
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
    task->link->unclaimed++;
    if (status != PACE_OK)
        set_failure(task, status, error);
}

static void write_out(const pace_task *task, void *out)
{
    link_unlock(task->link);
    if (task->divisor == 0)
        copy_part(out, span_bytes(task->result), task->size, task->size >= STREAM_FROM);
    else
        divide_floats(out, span_bytes(task->result), task->dtype,
                      task->size / dtype_size(task->dtype), task->divisor);
    link_lock(task->link);
}

static void place_result(pace_task *task)
{
    struct device *device = task->link->device;
    struct error error;
    if (task->divisor != 0 && (task->out == NULL || task->on_gpu)) {
        struct span mean;
        if (!pool_take(&task->link->staging, task->size, &mean, &error)) {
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
    struct group_link *link = task->link;
    task->phase = TASK_CLAIMED;
    link->unclaimed--;
    DL_DELETE(link->tasks, task);
    if (task->status == PACE_OK && task->size > 0)
        place_result(task);
    if (task->out != NULL || task->status != PACE_OK)
        span_drop(&task->result);
    task->phase = TASK_DONE;
    pthread_cond_broadcast(&link->news);
}

/* Another thread may be copying its result, which is soon over. */
static void await_claim(pace_task *task)
{
    while (task->phase == TASK_CLAIMED)
        pthread_cond_wait(&task->link->news, &task->link->lock);
}

static uint64_t deadline_after(uint32_t wait_ms)
{
    return wait_ms == 0 ? NEVER : clock_now_ms() + wait_ms;
}

/* Returns when to call it again. If other threads make calls, one of them may yet set us free. */
static uint64_t tell_if_stuck(struct group_link *link, uint64_t id)
{
    uint64_t now_ms = clock_now_ms();
    if (link->called_by_others || link->stuck_in == id || gettid() != link->uplink.pid)
        return NEVER;
    if (link->blocked_in != id) {
        link->blocked_in = id;
        link->blocked_since_ms = now_ms;
    }
    if (now_ms < link->blocked_since_ms + STUCK_MS)
        return link->blocked_since_ms + STUCK_MS;
    link_send(link, &(struct message){MSG_STUCK, .stuck = {id}});
    return NEVER;
}

/* After PACE_AGAIN, the caller may do something else than wait on. */
static void tell_if_free(struct group_link *link, uint64_t id)
{
    if (link->stuck_in == id && gettid() == link->uplink.pid)
        link_send(link, &(struct message){MSG_STUCK, .stuck = {0}});
}

pace_status tasks_make_room(pace_group *group)
{
    struct group_link *link = group->link;
    uint64_t deadline_ms = deadline_after(group->wait_ms);
    while (link->failure == PACE_OK) {
        pace_task *task;
        if (link->unclaimed >= MOST_UNCLAIMED) {
            DL_SEARCH_SCALAR(link->tasks, task, phase, TASK_ANSWERED);
            if (task != NULL)
                claim(task);
        } else if (link->in_flight < MAX_TASKS) {
            return PACE_OK;
        } else if (clock_now_ms() >= deadline_ms) {
            tell_if_free(link, ANY_TASK);
            return PACE_AGAIN;
        } else {
            uint64_t until_ms = min_u64(deadline_ms, tell_if_stuck(link, ANY_TASK));
            if (link->failure == PACE_OK)
                link_wait(link, until_ms);
        }
    }
    return GROUP_FAIL(group, link->failure, "%s", link->error.text);
}

static void await_answer(pace_task *task, int timeout_ms)
{
    uint64_t deadline_ms =
        timeout_ms < 0 ? deadline_after(task->wait_ms) : clock_now_ms() + (uint64_t)timeout_ms;
    while (task->phase == TASK_IN_FLIGHT) {
        uint64_t until_ms =
            min_u64(deadline_ms, timeout_ms < 0 ? tell_if_stuck(task->link, task->id) : NEVER);
        if (task->phase != TASK_IN_FLIGHT ||
            (!link_wait(task->link, until_ms) && deadline_ms != NEVER) ||
            clock_now_ms() >= deadline_ms)
            return;
    }
}

pace_status pace_task_wait(pace_task *task, int timeout_ms)
{
    if (task == NULL || uplink_is_forked(&task->link->uplink))
        return PACE_INVALID;
    link_lock(task->link);
    await_answer(task, timeout_ms);
    if (task->phase == TASK_IN_FLIGHT)
        tell_if_free(task->link, task->id);
    if (task->phase == TASK_ANSWERED)
        claim(task);
    await_claim(task);
    pace_status status = task->phase == TASK_DONE ? task->status : PACE_AGAIN;
    link_unlock(task->link);
    return status;
}

static bool is_done(const pace_task *task)
{
    if (task == NULL || uplink_is_forked(&task->link->uplink))
        return false;
    link_lock(task->link);
    bool done = task->phase == TASK_DONE;
    link_unlock(task->link);
    return done;
}

const char *pace_task_error(const pace_task *task)
{
    if (task == NULL)
        return "the task is NULL; see pace_group_error() for why it did not start";
    if (uplink_is_forked(&task->link->uplink))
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
    if (task == NULL || uplink_is_forked(&task->link->uplink))
        return;
    link_lock(task->link);
    await_claim(task);
    task->link->unclaimed -= task->phase == TASK_ANSWERED;
    if (task->phase != TASK_DONE)
        DL_DELETE(task->link->tasks, task);
    span_drop(&task->result);
    link_release(task->link);
    free(task->error);
    free(task);
}
