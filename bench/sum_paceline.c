/* Times Paceline's sum, worker to worker, through the public API. Run it under `paceline run`. */
#include <paceline.h>
#include <stdio.h>
#include <stdlib.h>

#include "sum.h"

static pace_group *group;
static pace_buffer *buffer;
static pace_task *task;

static void check(pace_status status)
{
    if (status != PACE_OK) {
        fprintf(stderr, "%s\n", task == NULL ? pace_group_error(group) : pace_task_error(task));
        exit(1);
    }
}

static const float *sum(struct contender *contender, size_t count)
{
    pace_task_free(task);
    check(pace_allreduce(group, contender->input, NULL, count, PACE_F32, PACE_SUM, &task));
    check(pace_task_wait(task, PACE_FOREVER));
    return pace_task_data(task);
}

int main(int argc, char **argv)
{
    (void)argc;
    check(pace_group_new(&group));
    check(pace_buffer_new(group, LARGEST_SUM, &buffer));
    struct contender contender = {(int)pace_group_rank(group), (int)pace_group_size(group),
                                  pace_buffer_data(buffer), sum};
    int status = time_sums(&contender, argv + 1);
    pace_task_free(task);
    pace_buffer_free(buffer);
    pace_group_free(group);
    return status;
}
