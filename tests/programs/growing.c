/* Drives the loop as a Python adapter would: its state is described on request, and gains an entry
 * after the first step, as Adam's does. Its waits time out, and its gradient is bfloat16. */
#include <math.h>
#include <paceline.h>
#include <stdlib.h>
#include <string.h>

#include "script.h"

enum { SIZE = 5 };

static float weights[SIZE];
static bool has_moment;
static double moment[SIZE];
static double best = INFINITY;
static char phase[16] = "new";
static uint64_t loads, timeouts;

static uint32_t add(pace_job *job, uint32_t parent, const char *key, pace_kind kind, void *data)
{
    static const uint64_t shape[] = {SIZE};
    uint32_t id = 0;
    pace_entry entry = {sizeof entry, parent,          kind,          key,
                        .data = data, .dimensions = 1, .shape = shape};
    entry.dtype = data == moment ? PACE_F64 : PACE_F32;
    pace_state_add(job, &entry, &id);
    return id;
}

static void describe(pace_job *job)
{
    pace_state_clear(job);
    add(job, PACE_ROOT, "weights", PACE_TENSOR, weights);
    add(job, PACE_ROOT, "best", PACE_REAL, &best);
    add(job, PACE_ROOT, "phase", PACE_TEXT, phase);
    add(job, PACE_ROOT, "nothing", PACE_NONE, NULL);
    uint32_t moments = add(job, PACE_ROOT, "moments", PACE_LIST, NULL);
    if (has_moment)
        add(job, moments, NULL, PACE_TENSOR, moment);
}

static void load(pace_job *job)
{
    pace_entry entry = PACE_ENTRY_INIT;
    has_moment = false;
    memset(moment, 0, sizeof moment);
    for (uint32_t id = 1; pace_incoming_entry(job, id, &entry) == PACE_OK; id++) {
        if (entry.kind == PACE_TENSOR)
            pace_incoming_read(job, id, entry.key == NULL ? (void *)moment : weights);
        has_moment |= entry.key == NULL;
        if (entry.kind == PACE_REAL)
            best = *(double *)entry.data;
        if (entry.kind == PACE_TEXT)
            snprintf(phase, sizeof phase, "%s", (char *)entry.data);
    }
    loads++;
}

/* True if the call is to be repeated. */
static bool serve(pace_job *job, pace_status status)
{
    if (status == PACE_SAVE_STATE)
        describe(job);
    if (status == PACE_LOAD_STATE)
        load(job);
    timeouts += status == PACE_AGAIN;
    return status == PACE_SAVE_STATE || status == PACE_LOAD_STATE || status == PACE_AGAIN;
}

static void run_step(pace_job *job, const pace_step *step)
{
    pace_batch batch = PACE_BATCH_INIT;
    uint16_t gradient[SIZE];
    for (pace_status status;
         (status = pace_next_batch(job, &batch)) == PACE_OK || serve(job, status);) {
        if (status != PACE_OK)
            continue;
        for (int k = 0; k < SIZE; k++)
            gradient[k] = (uint16_t)(0x3f80 + (batch.indices[0] + (uint64_t)k) % 100);
        pace_backward(job, 1, batch.count);
        pace_add(job, 0, gradient);
        hold_on_cue(step->number);
        dawdle();
    }
    pace_read(job, 0, gradient, NULL);
    for (int k = 0; k < SIZE; k++) {
        moment[k] = 0.99 * moment[k] + gradient[k];
        weights[k] += (float)(moment[k] / 1e6);
    }
    has_moment = true;
    if (step->number == 0)
        snprintf(phase, sizeof phase, "gr\xc3\xb6wn");
}

int main(void)
{
    pace_options options = PACE_OPTIONS_INIT;
    options.samples = 1000;
    options.batch_size = 4;
    options.steps = setting("STEPS", 1500);
    options.manual_state = true;
    options.wait_ms = 5;
    pace_job *job;
    pace_step step = PACE_STEP_INIT;
    pace_status status;
    pace_job_new(&options, &job);
    pace_segment_add(job, "weights", PACE_GRADIENT, PACE_BF16, 1, (uint64_t[]){SIZE}, NULL);
    while ((status = pace_next_step(job, &step)) == PACE_OK || serve(job, status))
        if (status == PACE_OK)
            run_step(job, &step);
    if (status == PACE_END) {
        FILE *out = open_final();
        fprintf(out,
                "{\"loads\": %llu, \"timeouts\": %llu, \"values\": [\"%s\", \"%g\", %.17g, %.17g]}",
                (unsigned long long)loads, (unsigned long long)timeouts, phase, best,
                weights[SIZE - 1], moment[SIZE - 1]);
        fclose(out);
    } else {
        fprintf(stderr, "%s\n", pace_job_error(job));
    }
    pace_job_free(job);
    return status < 0;
}
