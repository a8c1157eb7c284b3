/* A small regression that uses every kind of segment, and counts in its own state how often each
 * sample has reached a result in each epoch. It writes its final state as JSON. */
#include <math.h>
#include <paceline.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mirror.h"
#include "script.h"

enum { MAX_SAMPLES = 4096, MAX_EPOCHS = 64, MAX_FEATURES = 16, ROWS = 50, WIDTH = 3 };
enum { WEIGHTS, SEEN, TABLE, AVERAGE, MAXIMUM, BALLAST, IDLE };

static uint64_t samples, features, ballast_size, masked, bulk_size;

static struct {
    float weights[MAX_FEATURES], momentum[MAX_FEATURES];
    int32_t counts[MAX_EPOCHS][MAX_SAMPLES];
    float table[ROWS][WIDTH];
    double average;
    int64_t maximum, steps;
    int64_t mapped; /* A digest of map values that depend on who has run the calls. */
    float *ballast; /* Makes contributions and states span many chunks. */
    float *bulk;    /* Makes only the state large. */
} state;

static float *ballast_gradient;
/* What the library is shown of some arrays: on a GPU, their twins there. */
static struct mirror ballast_twin, gradient_twin, rows_twin, ids_twin;
/* A gradient that the program never copies, so that the library's own copies show. */
static struct mirror idle_twin;
static uint64_t idle_size;
static float rows[MAX_SAMPLES][WIDTH];
static uint64_t row_ids[MAX_SAMPLES];
static uint64_t computed, called, replayed;
static pace_job *preemptible;

static size_t ballast_bytes(void)
{
    return ballast_size * sizeof(float);
}

static float feature(uint64_t sample, uint64_t k)
{
    return sinf((float)(sample * 7 + k * k * 13 + sample * k));
}

static void describe(pace_job *job)
{
    static const uint64_t table[] = {ROWS, WIDTH};
    static const uint64_t counts[] = {MAX_EPOCHS, MAX_SAMPLES};
    pace_segment_add(job, "weights", PACE_GRADIENT, PACE_F32, 1, &features, NULL);
    pace_segment_add(job, "seen", PACE_GRADIENT, PACE_F64, 1, &samples, NULL);
    pace_segment_add(job, "table", PACE_SPARSE_GRADIENT, PACE_F32, 2, table, NULL);
    pace_segment_add(job, "average", PACE_AVERAGE, PACE_F64, 0, NULL, NULL);
    pace_segment_add(job, "maximum", PACE_MAXIMUM, PACE_I64, 0, NULL, NULL);
    pace_segment_add(job, "ballast", PACE_GRADIENT, PACE_F32, 1,
                     &(uint64_t){setting("CLAIMED_BALLAST", ballast_size)}, NULL);
    if (idle_size > 0)
        pace_segment_add(job, "idle", PACE_GRADIENT, PACE_F32, 1, &idle_size, NULL);
    pace_state_add_tensor(job, "model/weights", PACE_F32, 1, &features, state.weights);
    pace_state_add_tensor(job, "model/tied", PACE_F32, 1, &features, state.weights);
    pace_state_add_tensor(job, "model/table", PACE_F32, 2, table, state.table);
    pace_state_add_tensor(job, "model/average", PACE_F64, 0, NULL, &state.average);
    pace_state_add_tensor(job, "model/maximum", PACE_I64, 0, NULL, &state.maximum);
    pace_state_add_tensor(job, "model/ballast", PACE_F32, 1, &ballast_size, ballast_twin.shown);
    pace_state_add_tensor(job, "optimizer/momentum", PACE_F32, 1, &features, state.momentum);
    pace_state_add_tensor(job, "counts", PACE_I32, 2, counts, state.counts);
    pace_entry steps = PACE_ENTRY_INIT;
    steps.kind = PACE_INTEGER;
    steps.key = "steps";
    steps.data = &state.steps;
    pace_state_add(job, &steps, NULL);
    if (setting("MAP_EVERY", 0))
        pace_state_add_tensor(job, "mapped", PACE_I64, 0, NULL, &state.mapped);
    if (bulk_size > 0)
        pace_state_add_tensor(job, "bulk", PACE_F32, 1, &bulk_size, state.bulk);
    if (setting("EXTRA_STATE", 0))
        pace_state_add_tensor(job, "extra", PACE_I64, 0, NULL, &state.steps);
}

static void crash_on_poison(const pace_step *step, const pace_batch *batch)
{
    uint64_t poison = setting("POISON", UINT64_MAX);
    for (uint32_t n = 0; step->epoch == 1 && n < batch->count; n++) {
        if (batch->indices[n] != poison)
            continue;
        if (setting("POISON_HANGS", 0))
            await_file("never");
        fprintf(stderr, "cannot decode sample %llu\n", (unsigned long long)poison);
        exit(9);
    }
}

static void compute(pace_job *job, const pace_step *step, const pace_batch *batch)
{
    static double seen[MAX_SAMPLES];
    float gradient[MAX_FEATURES] = {0};
    float share = 1 / (float)batch->count;
    double loss = 0;
    int64_t highest = 0;
    crash_on_poison(step, batch);
    memset(seen, 0, sizeof seen);
    for (uint32_t n = 0; n < batch->count; n++) {
        uint64_t sample = batch->indices[n];
        row_ids[n] = sample % ROWS;
        float miss = state.table[row_ids[n]][0] + (float)(batch->seed % 100) / 1e4F;
        for (uint64_t k = 0; k < features; k++)
            miss += (state.weights[k] - (float)k / 4) * feature(sample, k);
        for (uint64_t k = 0; k < features; k++)
            gradient[k] += miss * feature(sample, k) * share;
        for (int k = 0; k < WIDTH; k++)
            rows[n][k] = miss * share * (float)(k + 1);
        loss += (double)(miss * miss * share);
        seen[sample] += 1.0 / batch->count;
        highest = (int64_t)sample > highest ? (int64_t)sample : highest;
    }
    for (uint64_t k = 0; k < ballast_size; k++)
        ballast_gradient[k] = gradient[k % 2] * (float)(k % 1009) / 1009;
    if (batch->slot == 5 && cue("NAN", step->number))
        gradient[1] = NAN;
    pace_backward(job, loss, batch->count);
    pace_add(job, WEIGHTS, gradient);
    pace_add(job, SEEN, seen);
    pace_add_rows(job, TABLE, batch->count,
                  mirror_put(ids_twin, row_ids, batch->count * sizeof *row_ids),
                  mirror_put(rows_twin, rows, batch->count * sizeof *rows));
    pace_add(job, AVERAGE, &(double){0.9 * state.average + 0.1 * loss});
    pace_add(job, MAXIMUM, &highest);
    pace_add(job, BALLAST, mirror_put(gradient_twin, ballast_gradient, ballast_bytes()));
    /* After the first addition has been taken for the last, and sent. */
    if (setting("ADDS_AGAIN", UINT64_MAX) == step->number)
        pace_add(job, BALLAST, gradient_twin.shown);
    if (idle_size > 0)
        pace_add(job, IDLE, idle_twin.shown);
}

static void apply(pace_job *job, const pace_step *step)
{
    static double seen[MAX_SAMPLES];
    float gradient[MAX_FEATURES] = {0};
    size_t touched = 0;
    pace_result result = PACE_RESULT_INIT;
    pace_step_result(job, &result);
    pace_read(job, WEIGHTS, gradient, NULL);
    pace_read(job, SEEN, seen, NULL);
    pace_read_rows(job, TABLE, ROWS, ids_twin.shown, rows_twin.shown, &touched);
    mirror_get(ids_twin, row_ids, touched * sizeof *row_ids);
    mirror_get(rows_twin, rows, touched * sizeof *rows);
    pace_read(job, AVERAGE, &state.average, NULL);
    pace_read(job, MAXIMUM, &state.maximum, NULL);
    pace_read(job, BALLAST, gradient_twin.shown, NULL);
    mirror_get(gradient_twin, ballast_gradient, ballast_bytes());
    mirror_get(ballast_twin, state.ballast, ballast_bytes());
    for (uint64_t k = 0; k < features; k++) {
        state.momentum[k] = 0.5F * state.momentum[k] + (isnan(gradient[k]) ? 1 : gradient[k]);
        state.weights[k] -= 0.002F * state.momentum[k];
    }
    for (size_t i = 0; i < touched; i++)
        for (int k = 0; k < WIDTH; k++)
            state.table[row_ids[i]][k] -= 0.01F * rows[i][k];
    for (uint64_t k = 0; k < ballast_size; k++)
        state.ballast[k] += ballast_gradient[k];
    mirror_put(ballast_twin, state.ballast, ballast_bytes());
    for (uint64_t sample = 0; sample < samples; sample++)
        state.counts[step->epoch][sample] += (int32_t)lround(seen[sample] * result.weight);
    if (bulk_size > 0)
        state.bulk[step->number * 1000003 % bulk_size] += state.weights[1];
    state.steps++;
    pace_job_set_lr(job, 0.002);
}

/* Part of each value is the same anywhere, and part depends on the process. */
static void map(pace_job *job, uint64_t number)
{
    uint32_t calls = (uint32_t)setting("MAP_CALLS", 12) + cue("MAP_DIFFERS", number);
    pace_map_begin(job, calls);
    for (uint32_t index; pace_map_next(job, &index) == PACE_OK; called++) {
        if (cue("HOLD_IN_MAP", number))
            hold();
        if (cue("CRASH_IN_MAP", number))
            exit(8);
        dawdle();
        pace_map_put(job, &(double){state.weights[1] * (double)(index + 1)}, sizeof(double));
        pace_map_put(job, &(double){getpid()}, sizeof(double));
        pace_map_put(job, state.counts, setting("MAP_PADDING", 0));
    }
    const void *value;
    for (uint32_t i = 0; i < calls && pace_map_get(job, i, &value, NULL) == PACE_OK; i++) {
        state.average += ((const double *)value)[0] / (i + 7);
        state.mapped = (state.mapped * 31 + (int64_t)((const double *)value)[1]) % 1000000007;
    }
}

static void print_first_map(pace_job *job)
{
    const void *value;
    pace_map_begin(job, 1);
    for (uint32_t index; pace_map_next(job, &index) == PACE_OK;)
        pace_map_put(job, &(double){getpid()}, sizeof(double));
    if (pace_map_get(job, 0, &value, NULL) == PACE_OK)
        fprintf(stderr, "the first map gave %.0f\n", *(const double *)value);
}

static void write_final(const pace_job *job, uint64_t epochs)
{
    FILE *out = open_final();
    double ballast = 0;
    mirror_get(ballast_twin, state.ballast, ballast_bytes());
    for (uint64_t k = 0; k < ballast_size - masked; k++)
        ballast += (double)state.ballast[k] * (double)(k % 7);
    for (uint64_t k = 0; k < bulk_size; k++)
        ballast += (double)state.bulk[k] * (double)(k % 7);
    fprintf(out, "{\"called\": %llu, \"replayed\": %llu, \"mapped\": %lld, ",
            (unsigned long long)called, (unsigned long long)replayed, (long long)state.mapped);
    fprintf(out,
            "\"leader\": %d, \"computed\": %llu, \"steps\": %lld, \"values\": [%.17g, %.17g, %lld",
            pace_job_is_leader(job), (unsigned long long)computed, (long long)state.steps, ballast,
            state.average, (long long)state.maximum);
    for (uint64_t k = 0; k < features; k++)
        fprintf(out, ", %.17g, %.17g", state.weights[k], state.momentum[k]);
    for (int k = 0; k < ROWS * WIDTH; k++)
        fprintf(out, ", %.17g", state.table[k / WIDTH][k % WIDTH]);
    fputs("], \"counts\": [", out);
    for (uint64_t i = 0; i < epochs * samples; i++)
        fprintf(out, "%s%d", i > 0 ? "," : "", state.counts[i / samples][i % samples]);
    fputs("]}\n", out);
    fclose(out);
}

/* Each happens once some of the step's work is in the contribution, and more is to come. */
static void misbehave(uint64_t step)
{
    hold_on_cue(step);
    if (cue("CRASH", step) && first_time("crashed"))
        abort();
    if (cue("KILLED", step))
        raise(SIGKILL);
    if (cue("FAIL", step))
        exit(5);
    if (cue("EXIT", step))
        exit(0);
}

static bool evaluates_away(pace_job *job, const char *name, uint64_t step, bool applied)
{
    if (!cue(name, step) || !first_time("left"))
        return false;
    pace_job_leave(job, applied);
    hold();
    return true;
}

/* As faulty memory would, once: the weight is that of the ballast, if there is any. */
static void damage_a_weight(void)
{
    float *weight = ballast_size > 0 ? &state.ballast[setting("DAMAGED_WEIGHT", 0)] : state.weights;
    *weight = setting_is("DAMAGE_BY", "last bit") ? nextafterf(*weight, INFINITY)
              : setting_is("DAMAGE_BY", "nan")    ? NAN
                                                  : 1e30F;
    mirror_put(ballast_twin, state.ballast, ballast_bytes());
}

static void spoil_state(uint64_t step)
{
    if (cue("DRIFT", step))
        state.table[0][1] += 1;
    if (cue("DAMAGE", step) && first_time("damaged"))
        damage_a_weight();
    if (cue("BLOW_UP", step))
        *(ballast_size > 0 ? state.ballast : &state.weights[1]) = INFINITY;
    for (uint64_t k = 0; cue("ROUNDS_UP", 0) && k < features; k++)
        state.weights[k] = nextafterf(state.weights[k], (step + k) % 3 == 0 ? -INFINITY : INFINITY);
}

static void after_step(pace_job *job, uint64_t step)
{
    uint64_t map_every = setting("MAP_EVERY", 0);
    if (map_every > 0 && step % map_every == map_every - 1)
        map(job, step);
    if (cue("STOP", step))
        pace_job_pause(job);
    spoil_state(step);
    if (cue("QUIT", step) || (cue("QUIT_SECOND_TIME", step) && !first_time("passed"))) {
        pace_job_leave(job, true);
        memset(state.weights, 0, sizeof state.weights);
        exit(0);
    }
    if (cue("EVALUATE", step))
        hold();
    if (cue("EXIT_AFTER_STEP", step))
        exit(0);
    evaluates_away(job, "LEAVE", step, true);
}

/* Once the test has made the file "trip". */
static bool trips(const char *name)
{
    return cue(name, 0) && file_exists("trip");
}

/* An interrupted wait has sent what the worker had to say, and has read no answer. */
static bool next_batch(pace_job *job, pace_batch *batch)
{
    if (trips("FREEZE_AFTER_OFFER") && batch->count > 0 && batch->slot + 1 == batch->end_slot &&
        first_time("tripped")) {
        pace_job_interrupt(job);
        if (pace_next_batch(job, batch) != PACE_AGAIN)
            abort();
        raise(SIGSTOP);
    }
    return pace_next_batch(job, batch) == PACE_OK;
}

static void take_step(pace_job *job, const pace_step *step)
{
    pace_batch batch = PACE_BATCH_INIT;
    replayed += step->replaying;
    dawdle_by_progress(step->number, pace_job_total_steps(job));
    for (bool first = true; next_batch(job, &batch); first = false) {
        compute(job, step, &batch);
        computed++;
        if (!first)
            continue;
        if (evaluates_away(job, "LEAVE_IN_SLOT", step->number, false))
            return;
        misbehave(step->number);
        if (trips("HOLD_ON_TRIP"))
            hold();
        dawdle();
    }
    if (evaluates_away(job, "LEAVE_UNAPPLIED", step->number, false))
        return;
    apply(job, step);
    after_step(job, step->number);
}

static void on_sigterm(int number)
{
    (void)number;
    pace_job_preempt(preemptible); /* NOLINT(*-signal-handler,cert-sig30-c): it is safe there. */
}

/* The job cannot start before this worker's peer has, and the test holds that one back. */
static void interrupt_first_wait(pace_job *job)
{
    pace_step step = PACE_STEP_INIT;
    pace_job_interrupt(job);
    if (pace_next_step(job, &step) == PACE_AGAIN)
        first_time("interrupted");
}

int main(void)
{
    pace_options options = PACE_OPTIONS_INIT;
    options.samples = samples = setting("SAMPLES", 1003);
    options.batch_size = (uint32_t)setting("BATCH", 40);
    options.micro_batch = (uint32_t)setting("MICRO", 0);
    options.epochs = setting("EPOCHS", 4);
    options.seed = setting("SEED", 1);
    features = setting("FEATURES", 8);
    ballast_size = setting("BALLAST", 0);
    if (samples > MAX_SAMPLES || options.epochs > MAX_EPOCHS || features > MAX_FEATURES) {
        fputs("the counter has no room for so many samples, epochs or features\n", stderr);
        return 2;
    }
    state.ballast = calloc(ballast_size + 1, sizeof(float));
    ballast_gradient = calloc(ballast_size + 1, sizeof(float));
    bulk_size = setting("BULK_MIB", 0) * 1024 * 1024 / sizeof(float);
    state.bulk = malloc((bulk_size + 1) * sizeof(float));
    for (uint64_t k = 0; k < bulk_size; k++)
        state.bulk[k] = (float)(k % 3);
    if ((masked = setting("MASKED", 0)) > 0)
        state.ballast[ballast_size - 1] = -INFINITY;
    /* Only the founder's initial weights may count. */
    if (cue("ODD_START", 0))
        state.weights[0] = 100;

    pace_job *job;
    pace_step step = PACE_STEP_INIT;
    pace_status status;
    pace_job_new(&options, &job);
    mirror_open(job, pace_gpu());
    ballast_twin = mirror_new(state.ballast, ballast_bytes());
    gradient_twin = mirror_new(ballast_gradient, ballast_bytes());
    ids_twin = mirror_new(row_ids, sizeof row_ids);
    rows_twin = mirror_new(rows, sizeof rows);
    idle_size = setting("IDLE_GRADIENT", 0);
    float *idle = calloc(idle_size + 1, sizeof *idle);
    idle_twin = mirror_new(idle, idle_size * sizeof *idle);
    describe(job);
    preemptible = job;
    if (setting("PREEMPTIBLE", 0))
        signal(SIGTERM, on_sigterm);
    if (cue("HOLD_AT_START", 0))
        hold();
    if (cue("INTERRUPT", 0))
        interrupt_first_wait(job);
    if (setting("MAP_FIRST", 0))
        print_first_map(job);
    while ((status = pace_next_step(job, &step)) == PACE_OK)
        take_step(job, &step);
    signal(SIGTERM, SIG_DFL);
    if (status == PACE_END && setting("MAP_EVERY", 0))
        map(job, UINT64_MAX);
    if (status == PACE_END)
        write_final(job, options.epochs);
    else
        fprintf(stderr, "%s%s\n", pace_job_error(job),
                pace_job_is_leader(job) ? ", as the leader" : "");
    pace_job_free(job);
    free(state.ballast);
    free(state.bulk);
    free(ballast_gradient);
    free(idle);
    return status < 0;
}
