/* The public calls that open and close groups, and make their buffers. */
#include "worker/group.h"

#include <stdlib.h>
#include <utlist.h>

#include "common/text.h"

pace_status group_check(pace_group *group)
{
    if (group == NULL)
        return PACE_INVALID;
    if (group->link != NULL && uplink_is_forked(&group->link->uplink))
        return GROUP_FAIL(group, PACE_INVALID, "a forked child cannot use its parent's group");
    return group->failure;
}

static uint32_t number_in(const char *variable)
{
    const char *text = getenv(variable);
    return text == NULL ? 0 : (uint32_t)strtoul(text, NULL, 10);
}

static pace_status announce(pace_group *group, struct error *error)
{
    struct group_link *link = group->link;
    struct open open = {++link->handles_made, link->world_size, group->ranks, group->size};
    pace_status status = link_send(link, &(struct message){MSG_OPEN, .open = open});
    if (status != PACE_OK) {
        *error = link->error;
        return status;
    }
    group->handle = open.handle;
    link->groups++;
    return PACE_OK;
}

static pace_status open_all(pace_group *group)
{
    bool alone = !uplink_has_broker();
    group->rank = alone ? 0 : number_in(ENV_RANK);
    group->size = group->link->world_size = alone ? 1 : number_in(ENV_WORLD_SIZE);
    if (group->rank >= group->size || group->size > MAX_SLOTS)
        return GROUP_FAIL(group, PACE_INVALID,
                          ENV_RANK " and " ENV_WORLD_SIZE " are not a rank among up to %d; leave "
                                   "them as Paceline has set them",
                          MAX_SLOTS);
    if ((group->ranks = malloc(group->size * sizeof *group->ranks)) == NULL)
        return GROUP_FAIL(group, PACE_NO_MEMORY, "out of memory");
    for (uint32_t rank = 0; rank < group->size; rank++)
        group->ranks[rank] = rank;
    return announce(group, &group->error);
}

pace_status pace_group_new(pace_group **group)
{
    if (group == NULL)
        return PACE_INVALID;
    pace_group *made = *group = calloc(1, sizeof *made);
    if (made == NULL)
        return PACE_NO_MEMORY;
    made->gpu = pace_gpu();
    if ((made->link = link_new()) == NULL)
        return made->failure = GROUP_FAIL(made, PACE_NO_MEMORY, "out of memory");
    made->failure = open_all(made);
    link_unlock(made->link);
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
    if (parent->link->groups == MAX_GROUPS)
        return GROUP_FAIL(parent, PACE_INVALID, "%d groups are open; free some", MAX_GROUPS);
    return announce(made, &parent->error);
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
    link_lock(parent->link);
    if (made == NULL || own_ranks == NULL || seen == NULL) {
        status = GROUP_FAIL(parent, PACE_NO_MEMORY, "out of memory");
    } else {
        *made =
            (pace_group){parent->link,       .ranks = own_ranks,       .size = count,
                         .gpu = parent->gpu, .stream = parent->stream, .wait_ms = parent->wait_ms};
        status = choose_ranks(parent, ranks, seen, made);
    }
    parent->link->references += status == PACE_OK;
    link_unlock(parent->link);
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
    link_send(group->link, &(struct message){MSG_CLOSE, .close = {group->handle, reason}});
    group->handle = 0;
    if (--group->link->groups == 0)
        link_hang_up(group->link);
}

void pace_group_abort(pace_group *group, const char *reason)
{
    struct error text;
    if (group_check(group) != PACE_OK)
        return;
    error_set(&text, "%s", text_is_set(reason) ? reason : "it gave no reason");
    text_mend_utf8(text.text);
    link_lock(group->link);
    close_group(group, text.text);
    link_unlock(group->link);
    group->failure =
        GROUP_FAIL(group, PACE_FAILED, "this rank has aborted the group: %s", text.text);
}

void pace_group_free(pace_group *group)
{
    if (group == NULL || (group->link != NULL && uplink_is_forked(&group->link->uplink)))
        return;
    if (group->link != NULL) {
        link_lock(group->link);
        close_group(group, NULL);
        link_release(group->link);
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
    struct group_link *link = group->link;
    if (group->gpu < 0)
        return PACE_OK;
    if (link->device == NULL && (link->device = device_open(group->gpu, &group->error)) == NULL)
        return PACE_GPU_FAILED;
    if (link->device->ordinal != group->gpu)
        return GROUP_FAIL(group, PACE_INVALID,
                          "this worker's groups are on GPU %d, and cannot use GPU %d too; keep a "
                          "worker's tensors on one",
                          link->device->ordinal, group->gpu);
    return PACE_OK;
}

pace_status pace_group_set_gpu(pace_group *group, int gpu)
{
    pace_status status = group_check(group);
    if (status != PACE_OK)
        return status;
    int before = group->gpu;
    group->gpu = gpu;
    link_lock(group->link);
    status = group_open_gpu(group);
    link_unlock(group->link);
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
    *made = (pace_buffer){group->link, {shared, 0, bytes}};
    link_lock(group->link);
    group->link->references++;
    DL_APPEND(group->link->buffers, made);
    link_unlock(group->link);
    return PACE_OK;
}

void *pace_buffer_data(pace_buffer *buffer)
{
    return buffer == NULL ? NULL : span_bytes(buffer->span);
}

void pace_buffer_free(pace_buffer *buffer)
{
    if (buffer == NULL || uplink_is_forked(&buffer->link->uplink))
        return;
    link_lock(buffer->link);
    DL_DELETE(buffer->link->buffers, buffer);
    buffer->span.buffer->retired = true;
    span_drop(&buffer->span);
    link_release(buffer->link);
    free(buffer);
}
