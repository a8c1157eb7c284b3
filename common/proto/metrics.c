#include "common/proto/metrics.h"

#include <string.h>

#include "common/util/text.h"

static const char *const activity_names[] = {"none",    "compute", "follow",    "sum",
                                             "network", "wait",    "allreduce", NULL};

#define SELF struct point
SCHEMA(point, PLAIN(step, "step"), MEASURE(value, "value"), PLAIN(count, "count"));
#undef SELF
#define SELF struct time_series
SCHEMA(time_series, PLAIN(name, "name"), PLAIN(logged, "logged"), PLAIN(from, "from"),
       LIST(points, point, "points"));
#undef SELF
#define SELF struct metric_batch
SCHEMA(metric_batch, PLAIN(number), LIST(series_list, time_series));
#undef SELF
#define SELF struct metric
SCHEMA(metric, PLAIN(name, "name"), PLAIN(step, "step"), MEASURE(value, "value"));
#undef SELF
#define SELF struct metrics
SCHEMA(metrics, LIST(items, metric));
#undef SELF
#define SELF struct time_spent
SCHEMA(time_spent, PLAIN(computing_us), PLAIN(waiting_us));
#undef SELF
#define SELF struct workload
SCHEMA(workload, STRUCT(total, time_spent), STRUCT(recent, time_spent), PLAIN(silent_ms));
#undef SELF
#define SELF struct traffic
SCHEMA(traffic, MEASURE(summing), PLAIN(step_us), PLAIN(links), HEX(slowest_peer),
       PLAIN(slowest_us), PLAIN(fastest_us), MEASURE(bytes_per_second), MEASURE(steps_per_sum),
       PLAIN(round_trip_us));
#undef SELF
#define SELF struct interval
SCHEMA(interval, PLAIN(step), PLAIN(begin_us), PLAIN(end_us), PLAIN(track),
       ENUM(activity, activity_names));
#undef SELF
#define SELF struct trace
SCHEMA(trace, HEX(client), PLAIN(ticket), PLAIN(node), PLAIN(error), PLAIN(first_step),
       PLAIN(last_step), PLAIN(now_us), MEASURE(wall_seconds), PLAIN(oldest_step), HEX(run_id),
       PLAIN(has_steps), LIST(intervals, interval));
#undef SELF

bool metric_name_is_valid(const char *name)
{
    return text_is_set(name) && strlen(name) <= MAX_METRIC_NAME && text_is_utf8(name);
}
