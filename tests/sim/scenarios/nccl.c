/* Nodes that sum with NCCL. */
#include "broker/context.h"
#include "tests/sim/timeline.h"

/* Its peers wait for it inside NCCL, so under the new plan all three look late. */
static void plan_changes_while_a_gpu_hangs(struct sim *sim)
{
    struct sim_node *node = sim->nodes;
    struct sim_worker *worker = node->workers;
    sim->severity = LETHAL;
    sim->options.hang_timeout_ms = 30 * 60 * 1000;
    node->has_gpus = true;
    start(sim, "3");
    REACH(sim->nccl_reductions >= 5 && !node->broker->nccl_comm.in_reduction &&
          !worker->loop.nccl_comm.computing);
    worker->gpu.hangs = true;
    REACH(worker->loop.nccl_comm.computing);
    worker->life.paused_until_ms = NEVER;
    restart_coord(sim);
    uint64_t step = sim->furthest;
    EXPECT(sim->furthest > step + 1);
}

const struct scenario nccl_scenarios[] = {
    {"plan-changes-while-a-gpu-hangs", plan_changes_while_a_gpu_hangs},
    {NULL},
};
