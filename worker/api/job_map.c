/* The public calls of a map. */
#include <string.h>
#include <xxhash.h>

#include "common/util/text.h"
#include "worker/api/job.h"

static pace_status begin(pace_job *job, struct map_order order)
{
    uint32_t calls = order.calls;
    pace_status status = job_start(job);
    if (status != PACE_OK)
        return status;
    if (job->loop.phase == PHASE_INNER || job->loop.map.open)
        return JOB_FAIL(job, PACE_INVALID,
                        "a map cannot begin inside the inner loop or inside another map");
    if (calls > MAX_MAP_CALLS)
        return JOB_FAIL(job, PACE_INVALID, "a map has %u calls, over %d; do more in each", calls,
                        MAX_MAP_CALLS);
    if ((status = pace_merge(job)) != PACE_OK)
        return status;
    job->mapped_bytes = 0;
    order.alone = job->broker_client.channel == NULL;
    if (!loop_open_map(&job->loop, order))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while beginning a map");
    return PACE_OK;
}

pace_status pace_map_begin(pace_job *job, uint32_t calls)
{
    return begin(job, (struct map_order){calls});
}

pace_status pace_map_begin_named(pace_job *job, const char *name, uint32_t calls, bool on_leader)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (!text_is_set(name))
        return JOB_FAIL(job, PACE_INVALID, "a map's name is NULL or empty");
    return begin(job, (struct map_order){calls, XXH3_64bits(name, strlen(name)) | 1, on_leader});
}

pace_status pace_map_next(pace_job *job, uint32_t *index)
{
    enum loop_action next_action;
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (!job->loop.map.open || index == NULL)
        return JOB_FAIL(job, PACE_INVALID,
                        "no map is open, or the index is NULL; call pace_map_begin() first");
    if ((status = job_drive(job, loop_next_call, &next_action)) != PACE_OK)
        return status;
    *index = job->loop.map.index;
    return next_action == LOOP_CALL ? PACE_OK : PACE_END;
}

pace_status pace_map_put(pace_job *job, const void *data, size_t size)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (!job->loop.map.calling || (data == NULL && size > 0))
        return JOB_FAIL(job, PACE_INVALID,
                        "no call of a map is running, or its data is NULL; see pace_map_next()");
    if (size > MAX_MAP_BYTES - job->mapped_bytes)
        return JOB_FAIL(job, PACE_INVALID, MAP_TOO_LARGE);
    job->mapped_bytes += size;
    if (!bytes_append(&job->loop.map.value, data, size))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while keeping a map's value");
    return PACE_OK;
}

pace_status pace_map_get(pace_job *job, uint32_t index, const void **data, size_t *size)
{
    pace_status status = job_check(job);
    if (data != NULL)
        *data = NULL;
    if (size != NULL)
        *size = 0;
    if (status != PACE_OK)
        return status;
    const struct loop_map *map = &job->loop.map;
    if (map->open || index >= map->done.values_count || data == NULL)
        return JOB_FAIL(job, PACE_INVALID,
                        "no finished map has a call %u, or the data is NULL; call pace_map_next() "
                        "until PACE_END first",
                        index);
    *data = map->done.values[index].bytes;
    if (size != NULL)
        *size = map->done.values[index].bytes_count;
    return PACE_OK;
}
