/* Workers that read their own streams, and what must hold of their positions.
 *
 * A batch's loss is its rank's bit, so a result shows whose batches it holds. In sync mode the
 * program counts them in its own state. A mark is the square of the position, which a batch that
 * was read at a wrong position spoils. */
#include <string.h>

#include "broker/context.h"
#include "tests/sim/sim.h"
#include "worker/loop/positions.h"

enum { MARK_BYTES = 4096 };

static uint64_t length_of(const struct sim *sim, uint32_t rank)
{
    struct chance chance = {sim->seed * SIM_RANKS + rank};
    if (sim->own_batches != 0)
        return sim->own_batches;
    uint64_t longest = sim->spec.async ? SIM_STEPS / 4 : SIM_STEPS;
    return chance_percent(&chance, 80) ? chance_in(&chance, 1, longest) : 0;
}

static float *counts_of(const struct sim *sim, const struct sim_worker *worker)
{
    return worker->ballast + sim->shapes[BALLAST] + 1;
}

void own_stream_equip(const struct sim *sim, struct sim_worker *worker)
{
    const struct process *process = &worker->node->broker->workers[worker->index].process;
    struct spec *spec = &worker->spec;
    if (process->world_size > SIM_RANKS)
        sim_fail(sim, "the world size has grown to %u", process->world_size);
    memcpy(worker->segments, sim->segments, sizeof worker->segments);
    spec->segments = worker->segments;
    spec->ranks = process->world_size;
    worker->segments[spec->segments_count++] = positions_segment(spec, worker->shape);
    worker->loop.positions.rank = process->rank;
    worker->loop.progress.seeks = true;
}

bool own_stream_has_batch(const struct sim *sim, const struct sim_worker *worker)
{
    return positions_own(&worker->loop) < length_of(sim, worker->loop.positions.rank);
}

static uint64_t square_in_mark(const struct loop *loop, uint32_t rank)
{
    uint8_t mark[MARK_BYTES];
    uint64_t square;
    positions_read_mark(loop, rank, mark);
    memcpy(&square, mark, sizeof square);
    return square;
}

bool own_stream_begin_step(const struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    uint32_t rank = loop->positions.rank;
    uint64_t position = positions_own(loop);
    uint8_t mark[MARK_BYTES] = {0};
    bool is_counted = !sim->spec.async && loop->totals.data.buffer == NULL;
    if (square_in_mark(loop, rank) != position * position ||
        (is_counted && counts_of(sim, worker)[rank] != (float)position))
        sim_fail(sim, "rank %u is not at its position", rank);
    if (position > length_of(sim, rank))
        sim_fail(sim, "rank %u has had more batches than there are", rank);
    memcpy(mark, &(uint64_t){(position + 1) * (position + 1)}, sizeof position);
    positions_set_mark(loop, mark);
    return own_stream_has_batch(sim, worker) || !loop_run_dry(loop);
}

void own_stream_check_result(const struct sim *sim, struct sim_worker *worker)
{
    const struct loop *loop = &worker->loop;
    uint32_t bits = (uint32_t)totals_footer(loop->totals, FOOTER_LOSS);
    bool has_own = (bits >> loop->positions.rank & 1) != 0;
    if (sim->spec.async || loop_step_is_discarded(loop))
        return;
    if (__builtin_popcount(bits) != totals_footer(loop->totals, FOOTER_WEIGHT))
        sim_fail(sim, "a step holds two batches of one rank");
    if (worker->offered && loop->counted != has_own)
        sim_fail(sim, "a worker is misled about whether its batch has counted");
}

static bool may_leave_early(const struct sim *sim)
{
    return sim->depart_percent > 0 || sim->quit_at != 0;
}

void own_stream_apply(const struct sim *sim, struct sim_worker *worker)
{
    uint32_t bits = (uint32_t)totals_footer(worker->loop.totals, FOOTER_LOSS);
    float *counts = counts_of(sim, worker);
    for (uint32_t rank = 0; rank < worker->spec.ranks; rank++) {
        if ((bits >> rank & 1) == 0 && sim->spec.every_rank && !may_leave_early(sim) &&
            counts[rank] < (float)length_of(sim, rank))
            sim_fail(sim, "a step was done without rank %u", rank);
        counts[rank] += (float)(bits >> rank & 1);
    }
}

void own_stream_check_end(const struct sim *sim, const struct sim_worker *worker)
{
    if (!worker->loop.end->finished || sim->last_step == SIM_STEPS || may_leave_early(sim))
        return;
    for (uint32_t rank = 0; rank < worker->spec.ranks; rank++)
        if (square_in_mark(&worker->loop, rank) != length_of(sim, rank) * length_of(sim, rank))
            sim_fail(sim, "the job finished before the stream of rank %u had run dry", rank);
}
