/* group.h: a worker's process groups, and the one connection to the broker that they share.
 *
 * Any thread that waits may be the one that reads the connection, for all of them. The connection's
 * lock guards everything here. Large copies on the host are made without it. */
#ifndef PACE_WORKER_API_GROUP_H
#define PACE_WORKER_API_GROUP_H

#include <pthread.h>

#include "common/mem/pool.h"
#include "gpu/device.h"
#include "worker/io/broker_client.h"

struct group_connection {
    struct broker_client broker_client;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint32_t references; /* One for each group, task and buffer. */
    bool reading;
    pace_status failure; /* The first failure is final. */
    struct error error;

    uint32_t world_size;
    uint32_t groups, in_flight, unclaimed;
    uint64_t handles_made, tasks_made;
    pace_task *tasks; /* The tasks whose results have yet to be put in place. */
    pace_buffer *buffers;
    struct pool staging;
    uint64_t trim_at_ms;
    struct device *device;

    bool called_by_others; /* A thread other than the main one has made a call. */
    uint64_t stuck_in;     /* The task of the last STUCK message, or 0. */
    /* The task that the main thread has waited for since its last call, or 0. */
    uint64_t blocked_in, blocked_since_ms;
};

struct pace_group {
    struct group_connection *connection; /* NULL if it could not be made. */
    uint64_t handle;                     /* 0 once it is closed. */
    uint64_t *ranks;                     /* The members' ranks in the job. */
    uint32_t rank, size;
    int gpu;
    void *stream;
    uint32_t wait_ms;
    pace_status failure;
    struct error error;
};

struct pace_buffer {
    struct group_connection *connection; /* NULL if a job has lent it. */
    struct span span;
    bool is_given_back;
    pace_buffer *prev, *next;
};

enum task_phase { TASK_IN_FLIGHT, TASK_ANSWERED, TASK_CLAIMED, TASK_DONE };

struct pace_task {
    struct group_connection *connection;
    uint64_t id;
    enum task_phase phase;
    pace_status status;
    char *error;
    uint32_t wait_ms, source;

    struct span result; /* Holds a reference. */
    void *out;
    size_t size;
    bool on_gpu;
    void *stream;
    enum dtype dtype;
    uint32_t divisor; /* For a mean, the ranks that take part. Otherwise 0. */
    pace_task *prev, *next;
};

#define GROUP_FAIL(group, status, ...) (error_set(&(group)->error, __VA_ARGS__), (status))

/* group.c */
pace_status group_check(pace_group *group); /* Call it without the lock. */

/* Opens the group's GPU, if it has one. */
pace_status group_open_gpu(pace_group *group);

/* group_connection.c. The new connection has one reference, and is locked. NULL without memory. */
struct group_connection *connection_new(void);
void connection_lock(struct group_connection *connection);
void connection_unlock(struct group_connection *connection);

/* Drops a reference, and unlocks. */
void connection_release(struct group_connection *connection);

pace_status connection_send(struct group_connection *connection, const struct message *message);

/* Waits until a task may have changed, or for the deadline. False if a signal came first. */
bool connection_wait(struct group_connection *connection, uint64_t deadline_ms);

/* Call it once the last group is closed. */
void connection_hang_up(struct group_connection *connection);

void connection_trim(struct group_connection *connection);

/* group_tasks.c */
void task_answer(pace_task *task, pace_status status, const char *error, struct span result);

/* Waits until one more task may be in flight. */
pace_status tasks_make_room(pace_group *group);

#endif
