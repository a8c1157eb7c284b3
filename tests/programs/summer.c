/* Sums of every float type and of awkward sizes, all in flight at once, checked element by element.
 * It writes its rank, and the first error, as JSON. */
#include <paceline.h>
#include <stdlib.h>
#include <string.h>

#include "script.h"

static const size_t counts[] = {0, 1, 15, 16385, 700001};
static const pace_dtype types[] = {PACE_F32, PACE_F64, PACE_F16, PACE_BF16};
enum { COUNTS = sizeof counts / sizeof *counts, TASKS = 4 * COUNTS };

/* Whole numbers under 256 are exact in every type. */
static void put(void *data, pace_dtype type, size_t index, unsigned number)
{
    float value = (float)number;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (type == PACE_F32)
        ((float *)data)[index] = value;
    else if (type == PACE_F64)
        ((double *)data)[index] = value;
    else
        ((uint16_t *)data)[index] =
            (uint16_t)(type == PACE_BF16 ? bits >> 16 : (bits - (112 << 23)) >> 13);
}

static unsigned value_of(uint32_t rank, int task, size_t index)
{
    return 1 + (unsigned)((index + (size_t)rank * 5 + (size_t)task) % 23);
}

static bool is_right(const pace_group *group, int task, const char *result)
{
    pace_dtype type = types[task / COUNTS];
    size_t width = type == PACE_F64 ? 8 : 2 + 2 * (size_t)(type == PACE_F32);
    for (size_t i = 0; i < counts[task % COUNTS]; i++) {
        unsigned sum = 0;
        void *expected = &(union {
            double d;
            float f;
            uint16_t h;
        }){0};
        for (uint32_t rank = 0; rank < pace_group_size(group); rank++)
            sum += value_of(rank, task, i);
        put(expected, type, 0, sum);
        if (memcmp(expected, result + i * width, width) != 0)
            return false;
    }
    return true;
}

static const char *sum_all(pace_group *group, pace_buffer **buffers, pace_task **tasks, int *done)
{
    for (int task = 0; task < TASKS; task++) {
        size_t count = counts[task % COUNTS] + cue("DISAGREE", (uint64_t)task);
        if (cue("EXIT", (uint64_t)task))
            break;
        hold_on_cue((uint64_t)task);
        if (pace_buffer_new(group, count * sizeof(double), &buffers[task]) != PACE_OK)
            return pace_group_error(group);
        for (size_t i = 0; i < count; i++)
            put(pace_buffer_data(buffers[task]), types[task / COUNTS], i,
                value_of(pace_group_rank(group), task, i));
        if (pace_allreduce(group, buffers[task], count, types[task / COUNTS], PACE_SUM,
                           &tasks[task]) != PACE_OK)
            return pace_group_error(group);
    }
    for (; *done < TASKS && tasks[*done] != NULL; ++*done) {
        if (pace_task_wait(tasks[*done], PACE_FOREVER) != PACE_OK)
            return pace_group_error(group);
        if (!is_right(group, *done, pace_task_data(tasks[*done])))
            return "a wrong sum";
    }
    return "";
}

int main(void)
{
    pace_group *group;
    pace_buffer *buffers[TASKS] = {0};
    pace_task *tasks[TASKS] = {0};
    int done = 0;
    if (cue("ABSENT", 0))
        return 0;
    bool joined =
        pace_group_new(&group) == PACE_OK && pace_group_join(group, PACE_FOREVER) == PACE_OK;
    const char *error = joined ? sum_all(group, buffers, tasks, &done) : pace_group_error(group);
    FILE *out = open_final();
    fprintf(out, "{\"rank\": %u, \"size\": %u, \"done\": %d, \"error\": \"%s\"}",
            pace_group_rank(group), pace_group_size(group), done, error);
    fclose(out);
    for (int task = 0; task < TASKS; task++) {
        pace_task_free(tasks[task]);
        pace_buffer_free(buffers[task]);
    }
    pace_group_free(group);
    return 0;
}
