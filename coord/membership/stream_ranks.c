#include "coord/membership/stream_ranks.h"

#include <stdlib.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/membership/nodes.h"

static bool may_yet_report(const struct coord *coord, const struct node *node)
{
    return node->is_inherited && node->message == NULL &&
           coord->job.record.lineage.starts_count > 0 &&
           coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS;
}

uint32_t stream_ranks_count(const struct coord *coord)
{
    bool is_binding = coord->job.spec_digest != 0 || checkpoints_newest(coord) != NULL;
    /* A coordinator that has restarted may yet hear from the node that has the state. */
    for (uint32_t i = 0;
         !is_binding && coord->job.record.spec.ranks > 0 && i < coord->membership.nodes_count; i++)
        is_binding = stream_ranks_are_held_by(coord, &coord->membership.nodes[i]) ||
                     may_yet_report(coord, &coord->membership.nodes[i]);
    return is_binding ? (uint32_t)min_u64(coord->job.record.spec.ranks, MAX_SLOTS) : 0;
}

bool stream_ranks_is_spare(const struct coord *coord, const struct node *node)
{
    return node_is_up(node) && !node->ranked && stream_ranks_count(coord) > 0;
}

bool stream_ranks_are_known_to(const struct coord *coord, const struct node *node)
{
    const struct ranking *known = &node->heartbeat->ranking;
    if (stream_ranks_count(coord) == 0 || node->heartbeat->workers_count == 0)
        return true;
    return node->ranked ? known->world_size != 0 && ranges_equal(known->ranks, node->ranks)
                        : known->world_size == 0;
}

bool stream_ranks_are_held_by(const struct coord *coord, const struct node *node)
{
    return node->state == NODE_DOWN && node->had_slots &&
           coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS;
}

uint32_t stream_ranks_filled(const struct coord *coord)
{
    uint32_t filled = 0;
    EACH (node, &coord->membership, nodes)
        if (node_is_up(node) && node->ranked)
            filled += range_length(node->ranks);
    return filled;
}

struct taken {
    bool *ranks;
    uint32_t ranks_count;
};

static bool are_free(const struct taken *taken, struct range ranks)
{
    for (uint32_t rank = ranks.begin; rank < ranks.end; rank++)
        if (rank >= taken->ranks_count || taken->ranks[rank])
            return false;
    return true;
}

static void take(struct taken *taken, struct node *node, struct range ranks)
{
    for (uint32_t rank = ranks.begin; rank < ranks.end; rank++)
        taken->ranks[rank] = true;
    node->ranks = ranks;
    node->ranked = true;
}

/* Of two nodes that claim a rank, the one that has trained with it last keeps it. */
static bool settle_claims(struct coord *coord, struct taken *taken)
{
    bool news = false;
    for (int had_slots = 1; had_slots >= 0; had_slots--) {
        EACH (node, &coord->membership, nodes) {
            if (!node->ranked || node->had_slots != had_slots ||
                !(node_is_up(node) || stream_ranks_are_held_by(coord, node)))
                continue;
            node->ranked = false;
            if (are_free(taken, node->ranks))
                take(taken, node, node->ranks);
            news |= !node->ranked;
        }
    }
    return news;
}

/* A node must have ended the workers of its earlier ranks before it gets others. */
static bool is_available(const struct node *node)
{
    return node->state == NODE_UP && !node->ranked && node->heartbeat->ranking.world_size == 0;
}

/* For each number of workers up to `most`, the last node of the first set of available ones that
 * has so many, or NULL. The caller frees the list. */
static struct node **find_sets(const struct coord *coord, uint32_t most)
{
    struct node **last = xcalloc(most + 1, sizeof(struct node *));
    EACH (node, &coord->membership, nodes) {
        uint32_t count = is_available(node) ? node->heartbeat->workers_count : 0;
        for (uint32_t sum = most; count > 0 && sum >= count; sum--)
            if (last[sum] == NULL && (sum == count || last[sum - count] != NULL))
                last[sum] = node;
    }
    return last;
}

/* Spares fill a vacancy wholly or not at all, since a part of it might fit no node that returns. */
static bool fill(struct coord *coord, struct taken *taken, struct range vacancy)
{
    uint32_t left = range_length(vacancy);
    uint32_t available = 0;
    EACH (node, &coord->membership, nodes)
        available += is_available(node) ? node->heartbeat->workers_count : 0;
    if (available < left)
        return false;
    struct node **last = find_sets(coord, left);
    for (struct node *node; (node = last[left]) != NULL; left -= range_length(node->ranks)) {
        uint32_t end = vacancy.begin + left;
        take(taken, node, (struct range){end - node->heartbeat->workers_count, end});
    }
    free(last);
    return left == 0;
}

static bool fill_vacancies(struct coord *coord, struct taken *taken)
{
    bool news = false;
    EACH (node, &coord->membership, nodes)
        if (!node->ranked && stream_ranks_are_held_by(coord, node))
            return false;
    EACH (node, &coord->membership, nodes)
        if (!node_is_up(node) && node->ranked && range_length(node->ranks) > 0 &&
            are_free(taken, node->ranks))
            news |= fill(coord, taken, node->ranks);
    for (struct range vacancy = {0}; vacancy.begin < taken->ranks_count;
         vacancy.begin = vacancy.end + 1) {
        vacancy.end = vacancy.begin;
        while (vacancy.end < taken->ranks_count && !taken->ranks[vacancy.end])
            vacancy.end++;
        news |= range_length(vacancy) > 0 && fill(coord, taken, vacancy);
    }
    return news;
}

static void report_spares(struct coord *coord, uint32_t count)
{
    if (!coord->job.started || stream_ranks_filled(coord) < count)
        return;
    EACH (node, &coord->membership, nodes) {
        if (!is_available(node) || node->is_known_as_spare)
            continue;
        node->is_known_as_spare = true;
        events_emit(coord, EVENT_WARNING, node->name, NULL,
                    "%s is a spare, and trains only in the place of a node that is lost. Each "
                    "worker reads its own stream, so the job keeps the %u rank%s that it began "
                    "with; for more, start a new job with --min-nodes",
                    node->name, count, plural(count));
    }
}

bool stream_ranks_advance(struct coord *coord)
{
    uint32_t count = stream_ranks_count(coord);
    struct taken taken = {xcalloc(count, sizeof(bool)), count};
    bool news = coord->membership.world_size != count;
    coord->membership.world_size = count;
    news |= settle_claims(coord, &taken);
    EACH (node, &coord->membership, nodes) {
        bool fits = range_length(node->ranks) == node->heartbeat->workers_count;
        if (is_available(node) && fits && are_free(&taken, node->ranks)) {
            take(&taken, node, node->ranks);
            news = true;
        }
    }
    news |= fill_vacancies(coord, &taken);
    EACH (node, &coord->membership, nodes)
        if (!node_is_up(node) && !stream_ranks_are_held_by(coord, node))
            node->ranked &= are_free(&taken, node->ranks);
    report_spares(coord, count);
    free(taken.ranks);
    return news;
}
