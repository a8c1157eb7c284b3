#include "cli/perfetto.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util/xalloc.h"

/* The most by which two nodes' clocks are taken to differ, once they have been aligned. */
enum { CLOCK_ERROR_US = 500 };

enum { TRACKS = MAX_NODE_WORKERS + 1 };

static const char *const titles[] = {
    [ACTIVITY_NONE] = "away",         [ACTIVITY_COMPUTE] = "compute", [ACTIVITY_FOLLOW] = "follow",
    [ACTIVITY_SUM] = "in-node sum",   [ACTIVITY_NETWORK] = "network", [ACTIVITY_WAIT] = "waiting",
    [ACTIVITY_ALLREDUCE] = "waiting",
};

struct delivery {
    uint64_t step;
    double at_us;
};

struct drawing {
    FILE *out;
    const struct node_traces *traces;
    double origin_us;
    struct delivery *deliveries; /* Sorted. */
    uint32_t deliveries_count;
};

bool perfetto_shows(const struct node_traces *traces, const struct trace *trace,
                    const struct interval *interval)
{
    return interval->track < TRACKS && interval->end_us >= interval->begin_us &&
           (!trace->has_steps ||
            (interval->step >= traces->first_step && interval->step <= traces->last_step));
}

static int by_step_and_time(const void *first, const void *second)
{
    const struct delivery *a = first;
    const struct delivery *b = second;
    if (a->step != b->step)
        return a->step < b->step ? -1 : 1;
    return (a->at_us > b->at_us) - (a->at_us < b->at_us);
}

static void collect_deliveries(struct drawing *drawing)
{
    EACH (node, drawing->traces, items) {
        EACH (interval, &node->message->trace, intervals) {
            if (!perfetto_shows(drawing->traces, &node->message->trace, interval))
                continue;
            drawing->origin_us =
                fmin(drawing->origin_us, (double)interval->begin_us + node->offset_us);
            if (interval->activity == ACTIVITY_ALLREDUCE)
                *APPEND(drawing, deliveries) =
                    (struct delivery){interval->step, (double)interval->begin_us + node->offset_us};
            if (interval->activity == ACTIVITY_COMPUTE)
                *APPEND(drawing, deliveries) =
                    (struct delivery){interval->step, (double)interval->end_us + node->offset_us};
        }
    }
    if (drawing->deliveries_count > 1)
        qsort(drawing->deliveries, drawing->deliveries_count, sizeof *drawing->deliveries,
              by_step_and_time);
}

/* Of the deliveries for that step up to that time. */
static double last_delivery(const struct drawing *drawing, struct delivery limit)
{
    uint32_t low = 0;
    for (uint32_t high = drawing->deliveries_count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (by_step_and_time(&drawing->deliveries[middle], &limit) <= 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 && drawing->deliveries[low - 1].step == limit.step
               ? drawing->deliveries[low - 1].at_us
               : -INFINITY;
}

/* Perfetto takes a thread's number to be unique among all processes. */
static uint64_t process_of(const struct drawing *drawing, const struct node_trace *node)
{
    return (uint64_t)(node - drawing->traces->items + 1) * 1000;
}

static void draw(const struct drawing *drawing, const struct node_trace *node,
                 struct interval interval)
{
    uint64_t process = process_of(drawing, node);
    if (interval.end_us == interval.begin_us)
        return;
    fprintf(drawing->out,
            ",\n{\"ph\":\"X\",\"name\":\"%s\",\"pid\":%" PRIu64 ",\"tid\":%" PRIu64
            ",\"ts\":%.0f,\"dur\":%" PRIu64,
            titles[interval.activity], process, process + interval.track,
            (double)interval.begin_us + round(node->offset_us - drawing->origin_us),
            interval.end_us - interval.begin_us);
    if (node->message->trace.has_steps)
        fprintf(drawing->out, ",\"args\":{\"step\":%" PRIu64 "}", interval.step);
    fputc('}', drawing->out);
}

/* A worker waits for the last of the others, and from then on for the result. */
static void draw_allreduce(const struct drawing *drawing, const struct node_trace *node,
                           struct interval interval)
{
    struct delivery limit = {interval.step,
                             (double)interval.end_us + node->offset_us + CLOCK_ERROR_US};
    double last_us = last_delivery(drawing, limit) - node->offset_us;
    struct interval rest = interval;
    rest.activity = drawing->traces->items_count > 1 ? ACTIVITY_NETWORK : ACTIVITY_SUM;
    if (last_us > (double)interval.begin_us)
        rest.begin_us = last_us < (double)interval.end_us ? (uint64_t)last_us : interval.end_us;
    interval.end_us = rest.begin_us;
    draw(drawing, node, interval);
    draw(drawing, node, rest);
}

static void name_track(const struct drawing *drawing, const struct node_trace *node, uint32_t track)
{
    uint64_t process = process_of(drawing, node);
    struct strbuf name = {"broker"};
    if (track > 0)
        strbuf_set(&name, "%s.%u", node->message->trace.node, track - 1);
    fprintf(drawing->out,
            ",\n{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%" PRIu64 ",\"tid\":%" PRIu64
            ",\"args\":{\"name\":\"%s\"}}",
            process, process + track, name.text);
}

/* From the end, since only the next interval of a track shows whether an allreduce had a result. */
static void draw_node(const struct drawing *drawing, const struct node_trace *node)
{
    const struct trace *trace = &node->message->trace;
    const struct interval *next[TRACKS] = {NULL};
    bool named[TRACKS] = {false};
    fprintf(drawing->out,
            "%s\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%" PRIu64
            ",\"args\":{\"name\":\"%s\"}}",
            node == drawing->traces->items ? "" : ",", process_of(drawing, node), trace->node);
    for (uint32_t i = trace->intervals_count; i-- > 0;) {
        const struct interval *interval = &trace->intervals[i];
        uint32_t track = interval->track % TRACKS;
        bool answered = next[track] != NULL && next[track]->step > interval->step;
        next[track] = interval;
        if (!perfetto_shows(drawing->traces, trace, interval))
            continue;
        if (!named[track])
            name_track(drawing, node, track);
        named[track] = true;
        (interval->activity == ACTIVITY_ALLREDUCE && answered ? draw_allreduce
                                                              : draw)(drawing, node, *interval);
    }
}

char *perfetto_text(const struct node_traces *traces)
{
    char *text = NULL;
    size_t size;
    struct drawing drawing = {or_abort(open_memstream(&text, &size)), traces, INFINITY};
    collect_deliveries(&drawing);
    fputs("{\"traceEvents\":[", drawing.out);
    EACH (node, traces, items)
        draw_node(&drawing, node);
    fputs("\n]}\n", drawing.out);
    fclose(drawing.out);
    free(drawing.deliveries);
    return or_abort(text);
}
