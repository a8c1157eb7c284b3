/* The public calls that describe the state and read an incoming one. */
#include <stdlib.h>
#include <string.h>

#include "worker/api/job.h"
#include "worker/state/fingerprint.h"

static struct entry to_entry(const pace_job *job, const pace_entry *given)
{
    const struct tree *tree = &job->state.tree;
    struct entry entry = {.kind = (enum entry_kind)given->kind,
                          .parent = given->parent,
                          .indexed = given->key == NULL,
                          .key = given->key == NULL ? "" : given->key,
                          .index = given->key == NULL ? given->index : 0,
                          .text = given->kind == PACE_TEXT && given->data ? given->data : "",
                          .may_differ = given->kind == PACE_TEXT && given->may_differ};
    if (given->kind == PACE_TENSOR) {
        entry.dtype = (enum dtype)given->dtype;
        entry.shape = (uint64_t *)given->shape;
        entry.shape_count = given->dimensions;
        entry.may_be_frozen = given->frozen;
    }
    if (given->kind == PACE_ALIAS)
        entry.target = given->target;
    if (given->kind == PACE_ALIAS && given->target < tree->entries_count) {
        entry.dtype = tree->entries[given->target].dtype;
        entry.shape = tree->entries[given->target].shape;
        entry.shape_count = tree->entries[given->target].shape_count;
    }
    return entry;
}

pace_status pace_state_add(pace_job *job, const pace_entry *entry, uint32_t *id)
{
    pace_entry given;
    pace_status status = job_check(job);
    if (status != PACE_OK ||
        (status = job_take_struct(job, &given, sizeof given, entry)) != PACE_OK)
        return status;
    struct entry converted = to_entry(job, &given);
    uint32_t added = state_add(&job->state, &converted, given.data, &job->error);
    if (added == 0)
        return JOB_FAIL(job, PACE_INVALID, "cannot add %s to the state: %s",
                        given.key == NULL ? "an item" : given.key, job->error.text);
    if (id != NULL)
        *id = added;
    return PACE_OK;
}

/* Walks `path`, which it cuts up, to its last key, and makes the dicts on the way. */
static bool place_at(struct state *state, char *path, struct entry *entry, struct error *error)
{
    for (char *slash; (slash = strchr(path, '/')) != NULL; path = slash + 1) {
        struct entry dict = {.kind = ENTRY_DICT, .parent = entry->parent, .key = path, .text = ""};
        *slash = '\0';
        entry->parent = state_find(state, dict.parent, &dict);
        if (entry->parent == 0 && (entry->parent = state_add(state, &dict, NULL, error)) == 0)
            return false;
    }
    entry->key = path;
    return true;
}

pace_status pace_state_add_tensor(pace_job *job, const char *path, pace_dtype dtype,
                                  uint32_t dimensions, const uint64_t *shape, void *data)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (path == NULL || (dimensions > 0 && shape == NULL))
        return JOB_FAIL(job, PACE_INVALID, "a tensor's path or shape is NULL");
    struct entry entry = {.kind = ENTRY_TENSOR,
                          .text = "",
                          .dtype = (enum dtype)dtype,
                          .shape = (uint64_t *)shape,
                          .shape_count = dimensions};
    entry.target = state_find_twin(&job->state, &entry, data);
    if (entry.target != 0)
        entry.kind = ENTRY_ALIAS;
    char *keys = strdup(path);
    if (keys == NULL)
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while adding %s", path);
    if (!place_at(&job->state, keys, &entry, &job->error) ||
        state_add(&job->state, &entry, data, &job->error) == 0)
        status =
            JOB_FAIL(job, PACE_INVALID, "cannot add %s to the state: %s", path, job->error.text);
    free(keys);
    return status;
}

pace_status pace_state_clear(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK)
        state_clear(&job->state);
    return status;
}

pace_status pace_state_digest(pace_job *job, uint64_t *digest)
{
    struct check check = {.fingerprint.order = {.kind = CHECK_SAMPLE, .exact = true}};
    pace_status status = job_open_gpu(job);
    if (status != PACE_OK)
        return status;
    if (digest == NULL)
        return JOB_FAIL(job, PACE_INVALID, "the pointer for the digest is NULL");
    bool ok = check_state(&job->state, &job->spec, NULL, &check, &job->error);
    arena_free(check.arena);
    *digest = check.fingerprint.digest;
    return ok ? job_check(job) : job_settle(job, PACE_NO_MEMORY);
}

static pace_status find_incoming(pace_job *job, uint32_t id, struct entry **entry)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (job->asked != PACE_LOAD_STATE) {
        JOB_FAIL(job, PACE_INVALID, "no state is incoming; wait for PACE_LOAD_STATE");
        return PACE_INVALID;
    }
    struct tree *tree = incoming_tree(&job->loop.incoming);
    if (id >= tree->entries_count)
        return PACE_END;
    *entry = &tree->entries[id];
    return PACE_OK;
}

static void *value_of(struct entry *entry)
{
    static const bool truth[] = {false, true};
    switch (entry->kind) {
    case ENTRY_BOOL:
        return (void *)&truth[entry->integer != 0];
    case ENTRY_INT:
        return &entry->integer;
    case ENTRY_FLOAT:
        return &entry->real;
    case ENTRY_TEXT:
        return (void *)entry->text;
    default:
        return NULL;
    }
}

pace_status pace_incoming_entry(pace_job *job, uint32_t id, pace_entry *entry)
{
    struct entry *found;
    pace_status status = find_incoming(job, id, &found);
    if (status != PACE_OK)
        return status;
    pace_entry out = {.parent = found->parent,
                      .kind = (pace_kind)found->kind,
                      .key = found->indexed ? NULL : found->key,
                      .index = found->index,
                      .data = value_of(found),
                      .dtype = (pace_dtype)found->dtype,
                      .dimensions = found->shape_count,
                      .shape = found->shape,
                      .target = found->target,
                      .frozen = incoming_lacks(&job->loop.incoming, id)};
    return job_give_struct(job, &out, sizeof out, entry);
}

pace_status pace_incoming_read(pace_job *job, uint32_t id, void *data)
{
    struct entry *found = NULL;
    pace_status status = find_incoming(job, id, &found);
    if (status != PACE_OK && status != PACE_END)
        return status;
    if (found == NULL || found->kind < ENTRY_TENSOR || data == NULL)
        return JOB_FAIL(job, PACE_INVALID, "incoming entry %u is not a tensor, or the data is NULL",
                        id);
    if (incoming_lacks(&job->loop.incoming, id))
        return JOB_FAIL(job, PACE_INVALID, "incoming entry %u is frozen; keep this worker's own",
                        id);
    incoming_read(&job->loop.incoming, id, data, job->device);
    return job_check(job);
}
