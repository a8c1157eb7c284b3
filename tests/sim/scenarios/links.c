/* Slow links, and joins over them. */
#include "broker/context.h"
#include "broker/replica/result_log.h"
#include "tests/sim/timeline.h"

/* As in main.c, a window stands for the real one of 8 MiB. */
static void slow_the_links(struct sim *sim, uint64_t window_ms)
{
    sim->window = 64 * KIB;
    sim->bytes_per_second = sim->window * 1000 / window_ms;
    sim->latency_ms = chance_in(&sim->chance, 0, 150);
}

/* The state is several windows. The network checks that no byte of it is sent twice. */
static void join_on_slow_link(struct sim *sim)
{
    struct sim_node *joiner = &sim->nodes[1];
    const uint64_t window_ms = 3000;
    slow_the_links(sim, window_ms);
    sim->padding_size = 4 * sim->window;
    join_late(sim, "11", 2);
    slow_down(sim);
    REACH(joiner->broker->catch_up.state.transfer.fetch.offset > 0);
    if (sim->nodes[0].to_peers[1][MAIN_CONNECTION].busy_until_us / 1000 > sim->now_ms + window_ms)
        sim_fail(sim, "more than a window of the state waits in the link's queue");
    EXPECT(has_slots(joiner) && step_of(joiner) > 0 && sim->furthest < SIM_STEPS);
}

/* One chunk takes longer than a link may be silent. */
static void chunk_outlasts_silence(struct sim *sim)
{
    slow_the_links(sim, 14000);
    sim->ballast_size = sim->window / 2 / sizeof(float);
    sim->stop_at = 3;
    sim->may_stop = true;
    start(sim, "11");
    REACH(sim->furthest == 1);
    uint64_t began_ms = sim->now_ms;
    REACH(sim->furthest == 2 && sim->now_ms > began_ms + 2 * (uint64_t)SILENCE_MS);
}

/* The others make more results during one transfer of the state than a log holds. */
static void joiner_is_outrun(struct sim *sim)
{
    struct sim_node *joiner = &sim->nodes[1];
    slow_the_links(sim, 7000);
    sim->padding_size = 4 * sim->window;
    sim->log_bytes = 1;
    join_late(sim, "11", 2);
    slow_down(sim);
    REACH(joiner->broker->catch_up.state.transfer.fetch.offset > 0);
    EXPECT(has_slots(joiner) && step_of(joiner) > 0 && sim->furthest < SIM_STEPS);
}

/* The change drops more results on their way to the joiner than a log usually holds. */
static void plan_changes_during_join(struct sim *sim)
{
    struct sim_node *joiner = &sim->nodes[1];
    slow_the_links(sim, 3000);
    sim->padding_size = 3 * sim->window;
    join_late(sim, "21", 2);
    slow_down(sim);
    const struct transfer *transfer = &joiner->broker->catch_up.state.transfer;
    REACH(transfer->fetch.offset > 0);
    uint64_t ticket = transfer->fetch.ticket;
    strike(sim, "delay the results", "");
    sim->nodes[0].cut_until_ms[1] = NEVER;
    REACH(sim->furthest > joiner->broker->head + 6);
    trainer_exit(sim, &sim->nodes[0].workers[1], EXIT_CLEAN);
    uint32_t plan = joiner->broker->plan->number;
    REACH(joiner->broker->plan->number > plan);
    sim->nodes[0].cut_until_ms[1] = 0;
    const struct broker *broker = joiner->broker;
    uint64_t from = transfer->first.version.step;
    REACH(result_log_first_gap(&broker->result_log, from, broker->head) != 0);
    uint64_t gap = result_log_first_gap(&broker->result_log, from, broker->head);
    REACH(transfer->blob.whole.buffer == NULL ||
          result_log_first_gap(&broker->result_log, from, broker->head) != gap);
    if (transfer->blob.whole.buffer == NULL)
        sim_fail(sim, "the joiner does not fetch the results that it lacks while its state comes");
    REACH(step_of(joiner) > 0 || (transfer->fetch.offset > 0 && transfer->fetch.ticket != ticket));
    if (step_of(joiner) == 0)
        sim_fail(sim, "the joiner gets the state a second time");
}

/* Many chunks are under way, so a repeat of them all mostly loses one again. */
static void repeats_are_lost_too(struct sim *sim)
{
    sim->largest_chunk = 256;
    sim->ballast_size = 8 * KIB;
    sim->stop_at = 3;
    sim->may_stop = true;
    start(sim, "11");
    REACH(sim->furthest == 1);
    strike(sim, "lose and repeat messages", "");
    sim->loss_percent = 10;
    sim->calm_at_ms = sim->now_ms + 3000;
    EXPECT(sim->furthest >= 3);
}

static const struct link *first_link(const struct sim *sim)
{
    return &sim->nodes[0].broker->links.items[0];
}

/* A step sums a few windows. */
static void sum_on_limited_flows(struct sim *sim, bool limits_each_flow)
{
    slow_the_links(sim, 500);
    sim->limits_each_flow = limits_each_flow;
    sim->latency_ms /= limits_each_flow ? 4 : 8;
    sim->largest_chunk = sim->window / 8;
    sim->ballast_size = 3 * sim->window / sizeof(float);
    start(sim, "11");
    REACH(sim->furthest == 1);
    REACH(first_link(sim)->capacity.connections > 1);
}

static void connections_are_added(struct sim *sim)
{
    sum_on_limited_flows(sim, true);
    EXPECT(first_link(sim)->capacity.stage == TRIAL_DECIDED &&
           first_link(sim)->capacity.connections > 1);
}

static void connections_do_not_help(struct sim *sim)
{
    sum_on_limited_flows(sim, false);
    REACH(first_link(sim)->capacity.connections == 1 || sim->furthest == SIM_STEPS - 1);
    if (first_link(sim)->capacity.connections > 1)
        sim_fail(sim, "the link keeps connections that do not help");
}

static void lose_connection(struct sim *sim, uint32_t index, bool for_good)
{
    sum_on_limited_flows(sim, true);
    REACH(first_link(sim)->connections[1].acknowledged > 0);
    strike(sim, "a connection is forgotten", "");
    sim->nodes[0].to_peers[1][index].is_dead = true;
    sim->refused_connections = (uint32_t)for_good << index;
    uint32_t plan = sim->nodes[0].broker->plan->number;
    uint64_t step = sim->furthest;
    EXPECT(sim->furthest > step + 2 && sim->nodes[0].broker->plan->number == plan);
}

static void main_connection_dies(struct sim *sim)
{
    lose_connection(sim, MAIN_CONNECTION, false);
}

static void further_connection_is_refused(struct sim *sim)
{
    lose_connection(sim, 1, true);
}

static void credit_connection_is_refused(struct sim *sim)
{
    lose_connection(sim, CREDIT_CONNECTION, true);
}

/* Credit and pings still get through. */
static void large_packets_are_dropped(struct sim *sim)
{
    sum_on_limited_flows(sim, false);
    strike(sim, "large packets are dropped", "");
    sim->drops_chunks = true;
    uint64_t deadline_ms = sim->now_ms + 5 * (uint64_t)SILENCE_MS;
    REACH(said(sim, "is broken") || sim->now_ms > deadline_ms);
    if (!said(sim, "is broken"))
        sim_fail(sim, "a link that carries no chunk is not reported");
    sim->drops_chunks = false;
}

/* The link holds several of the least windows. */
static void window_follows_the_link(struct sim *sim)
{
    slow_the_links(sim, 50);
    sim->latency_ms = 100 + sim->latency_ms;
    sim->largest_chunk = sim->window / 8;
    sim->ballast_size = 16 * sim->window / sizeof(float);
    sim->stop_at = 5;
    sim->may_stop = true;
    start(sim, "11");
    REACH(sim->furthest == 1);
    EXPECT(capacity_window(&first_link(sim)->capacity) >=
           sim->bytes_per_second * 2 * sim->latency_ms / 1000);
}

const struct scenario links_scenarios[] = {
    {"join-on-slow-link", join_on_slow_link},
    {"chunk-outlasts-silence", chunk_outlasts_silence},
    {"joiner-is-outrun", joiner_is_outrun},
    {"plan-changes-during-join", plan_changes_during_join},
    {"repeats-are-lost-too", repeats_are_lost_too},
    {"connections-are-added", connections_are_added},
    {"connections-do-not-help", connections_do_not_help},
    {"main-connection-dies", main_connection_dies},
    {"further-connection-is-refused", further_connection_is_refused},
    {"credit-connection-is-refused", credit_connection_is_refused},
    {"large-packets-are-dropped", large_packets_are_dropped},
    {"window-follows-the-link", window_follows_the_link},
    {NULL},
};
