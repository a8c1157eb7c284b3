/* The public calls that open and close groups, and make their buffers. */
#include "worker/api/group.h"

#include <stdlib.h>
#include <utlist.h>

#include "common/util/text.h"

pace_status group_check(pace_group *group)
{
    if (group == NULL)
        return PACE_INVALID;
    if (group->connection != NULL && broker_client_is_forked(&group->connection->broker_client))
        return GROUP_FAIL(group, PACE_INVALID, "a forked child cannot use its parent's group");
    return group->failure;
}

static pace_status send_open(pace_group *group, struct error *error)
{
    struct group_connection *connection = group->connection;
    struct open open = {++connection->handles_made, connection->world_size, group->ranks,
                        group->size};
    pace_status status = connection_send(connection, &(struct message){MSG_OPEN, .open = open});
    if (status != PACE_OK) {
        *error = connection->error;
        return status;
    }
    group->handle = open.handle;
    connection->groups++;
    return PACE_OK;
}

static pace_status open_all(pace_group *group)
{
    if (!broker_client_read_rank(&group->rank, &group->size, &group->error))
        return PACE_INVALID;
    group->connection->world_size = group->size;
    if ((group->ranks = malloc(group->size * sizeof *group->ranks)) == NULL)
        return GROUP_FAIL(group, PACE_NO_MEMORY, "out of memory");
    for (uint32_t rank = 0; rank < group->size; rank++)
        group->ranks[rank] = rank;
    return send_open(group, &group->error);
}

pace_status pace_group_new(pace_group **group)
{
    if (group == NULL)
        return PACE_INVALID;
    pace_group *made = *group = calloc(1, sizeof *made);
    if (made == NULL)
        return PACE_NO_MEMORY;
    made->gpu = pace_gpu();
    if ((made->connection = connection_new()) == NULL)
        return made->failure = GROUP_FAIL(made, PACE_NO_MEMORY, "out of memory");
    made->failure = open_all(made);
    connection_unlock(made->connection);
    return made->failure;
}

/* `seen` is zeroed, and has a place for each rank of the parent. */
static pace_status choose_ranks(pace_group *parent, const uint32_t *ranks, bool *seen,
                                pace_group *made)
{
    for (uint32_t i = 0; i < made->size; i++) {
        if (ranks[i] >= parent->size || seen[ranks[i]])
            return GROUP_FAIL(parent, PACE_INVALID,
                              "a subset has rank %u%s; name each of the ranks 0 to %u at most once",
                              ranks[i], ranks[i] < parent->size ? " twice" : "", parent->size - 1);
        seen[ranks[i]] = true;
        made->ranks[i] = parent->ranks[ranks[i]];
        if (ranks[i] == parent->rank)
            made->rank = i;
    }
    if (!seen[parent->rank])
        return GROUP_FAIL(parent, PACE_INVALID,
                          "rank %u is not in the subset; only those that are in it make it",
                          parent->rank);
    if (parent->connection->groups == MAX_GROUPS)
        return GROUP_FAIL(parent, PACE_INVALID, "%d groups are open; free some", MAX_GROUPS);
    return send_open(made, &parent->error);
}

pace_status pace_group_subset(pace_group *parent, const uint32_t *ranks, uint32_t count,
                              pace_group **subset)
{
    pace_status status = group_check(parent);
    if (subset != NULL)
        *subset = NULL;
    if (status != PACE_OK)
        return status;
    if (ranks == NULL || subset == NULL || count == 0 || count > parent->size)
        return GROUP_FAIL(parent, PACE_INVALID,
                          "a subset needs 1 to %u ranks, and a place for the new group",
                          parent->size);
    pace_group *made = malloc(sizeof *made);
    uint64_t *own_ranks = malloc(count * sizeof *own_ranks);
    bool *seen = calloc(parent->size, sizeof *seen);
    connection_lock(parent->connection);
    if (made == NULL || own_ranks == NULL || seen == NULL) {
        status = GROUP_FAIL(parent, PACE_NO_MEMORY, "out of memory");
    } else {
        *made =
            (pace_group){parent->connection, .ranks = own_ranks,       .size = count,
                         .gpu = parent->gpu, .stream = parent->stream, .wait_ms = parent->wait_ms};
        status = choose_ranks(parent, ranks, seen, made);
    }
    parent->connection->references += status == PACE_OK;
    connection_unlock(parent->connection);
    free(seen);
    if (status == PACE_OK) {
        *subset = made;
        return PACE_OK;
    }
    free(own_ranks);
    free(made);
    return status;
}

static void close_group(pace_group *group, const char *reason)
{
    if (group->handle == 0)
        return;
    connection_send(group->connection,
                    &(struct message){MSG_CLOSE, .close = {group->handle, reason}});
    group->handle = 0;
    if (--group->connection->groups == 0)
        connection_hang_up(group->connection);
}

void pace_group_abort(pace_group *group, const char *reason)
{
    struct strbuf text;
    if (group_check(group) != PACE_OK)
        return;
    strbuf_set(&text, "%s", text_is_set(reason) ? reason : "it gave no reason");
    text_repair_utf8(text.text);
    connection_lock(group->connection);
    close_group(group, text.text);
    connection_unlock(group->connection);
    group->failure =
        GROUP_FAIL(group, PACE_FAILED, "this rank has aborted the group: %s", text.text);
}

void pace_group_free(pace_group *group)
{
    if (group == NULL ||
        (group->connection != NULL && broker_client_is_forked(&group->connection->broker_client)))
        return;
    if (group->connection != NULL) {
        connection_lock(group->connection);
        close_group(group, NULL);
        connection_release(group->connection);
    }
    free(group->ranks);
    free(group);
}

const char *pace_group_error(const pace_group *group)
{
    return group == NULL ? "there is no group: memory ran out, or it is NULL" : group->error.text;
}

uint32_t pace_group_rank(const pace_group *group)
{
    return group == NULL ? 0 : group->rank;
}

uint32_t pace_group_size(const pace_group *group)
{
    return group == NULL ? 0 : group->size;
}

void pace_group_set_wait_ms(pace_group *group, uint32_t wait_ms)
{
    if (group != NULL)
        group->wait_ms = wait_ms;
}

void pace_group_set_stream(pace_group *group, void *stream)
{
    if (group != NULL)
        group->stream = stream;
}

pace_status group_open_gpu(pace_group *group)
{
    struct group_connection *connection = group->connection;
    if (group->gpu < 0)
        return PACE_OK;
    if (connection->device == NULL &&
        (connection->device = device_open(group->gpu, &group->error)) == NULL)
        return PACE_GPU_FAILED;
    if (connection->device->ordinal != group->gpu)
        return GROUP_FAIL(group, PACE_INVALID,
                          "this worker's groups are on GPU %d, and cannot use GPU %d too; keep a "
                          "worker's tensors on one",
                          connection->device->ordinal, group->gpu);
    return PACE_OK;
}

pace_status pace_group_set_gpu(pace_group *group, int gpu)
{
    pace_status status = group_check(group);
    if (status != PACE_OK)
        return status;
    int before = group->gpu;
    group->gpu = gpu;
    connection_lock(group->connection);
    status = group_open_gpu(group);
    connection_unlock(group->connection);
    if (status != PACE_OK)
        group->gpu = before;
    return status;
}

pace_status pace_buffer_new(pace_group *group, size_t bytes, pace_buffer **buffer)
{
    pace_status status = group_check(group);
    if (buffer != NULL)
        *buffer = NULL;
    if (status != PACE_OK)
        return status;
    if (buffer == NULL)
        return GROUP_FAIL(group, PACE_INVALID, "the place for the new buffer is NULL");
    struct buffer *shared = buffer_new_shared(bytes, &group->error);
    if (shared == NULL)
        return PACE_NO_MEMORY;
    pace_buffer *made = *buffer = malloc(sizeof *made);
    if (made == NULL) {
        buffer_unref(shared);
        return GROUP_FAIL(group, PACE_NO_MEMORY, "out of memory");
    }
    *made = (pace_buffer){group->connection, {shared, 0, bytes}};
    connection_lock(group->connection);
    group->connection->references++;
    DL_APPEND(group->connection->buffers, made);
    connection_unlock(group->connection);
    return PACE_OK;
}

void *pace_buffer_data(pace_buffer *buffer)
{
    return buffer == NULL ? NULL : span_bytes(buffer->span);
}

void pace_buffer_free(pace_buffer *buffer)
{
    if (buffer != NULL && buffer->connection == NULL) {
        (buffer->is_given_back ? buffer_unkeep : buffer_unref)(buffer->span.buffer);
        free(buffer);
        return;
    }
    if (buffer == NULL || broker_client_is_forked(&buffer->connection->broker_client))
        return;
    connection_lock(buffer->connection);
    DL_DELETE(buffer->connection->buffers, buffer);
    buffer->span.buffer->retired = true;
    span_drop(&buffer->span);
    connection_release(buffer->connection);
    free(buffer);
}
