#include "coord/checkpoint/shared_dir.h"

#include "common/util/path.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/job/events.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/nodes.h"

/* After the writer has had a problem for this long, another node tries, since the shared dir may be
 * mounted there. */
enum { TURN_MS = 60000 };

bool shared_dir_is_written_by(const struct coord *coord, const struct node *node)
{
    return coord->shared_dir.writer == 0 ? node->heartbeat->storages_count > STORAGE_SHARED
                                         : node->incarnation == coord->shared_dir.writer;
}

bool shared_dir_is_bucket(const struct coord *coord)
{
    return path_is_in_bucket(coord->job.record.shared_dir);
}

/* Prefers nodes that are connected and stay, then the current writer, and then servers, which have
 * time to spare. A bucket's writer needs a share of its own instead. */
static int fitness(const struct coord *coord, const struct node *node, bool in_trouble)
{
    if (!node_is_member(node) || node->message == NULL)
        return 0;
    bool writes = shared_dir_is_written_by(coord, node);
    if (in_trouble)
        return 1 + 8 * !node->excluded + 4 * (node->state == NODE_UP) + !writes;
    return 1 + 8 * !node->excluded + 4 * (node->state == NODE_UP) + 2 * writes +
           ((node->heartbeat->workers_count == 0) != shared_dir_is_bucket(coord));
}

struct shared_dir_mark shared_dir_mark(const struct coord *coord)
{
    bool wanted = coord->job.record.shared_dir != NULL && !coord->options.one_machine &&
                  !context_has_place(coord) && !shared_dir_is_bucket(coord) &&
                  !coord->sharing.settled && !job_has_ended(coord->job.outcome);
    return wanted ? (struct shared_dir_mark){coord->job.record.shared_dir, coord->random}
                  : (struct shared_dir_mark){0};
}

/* What the members see of each other's marks. */
struct views {
    uint32_t count[VISIBILITY_SHARED + 1];
    const struct node *alone, *other;
};

static struct views gather_views(const struct coord *coord)
{
    struct views views = {0};
    EACH (node, &coord->membership, nodes) {
        if (!node_is_member(node))
            continue;
        enum shared_dir_visibility visibility = node->heartbeat->mark_token == coord->random
                                                    ? node->heartbeat->shared_dir_visibility
                                                    : VISIBILITY_UNKNOWN;
        views.count[visibility]++;
        if (visibility != VISIBILITY_HUNG)
            *(views.alone == NULL && visibility == VISIBILITY_ALONE ? &views.alone : &views.other) =
                node;
    }
    return views;
}

bool shared_dir_is_checked(const struct coord *coord, struct error *why_not)
{
    return shared_dir_mark(coord).path == NULL || nodes_count_up(coord) < 2 ||
           (gather_views(coord).count[VISIBILITY_UNKNOWN] == 0 && !coord->sharing.in_doubt) ||
           FAIL(why_not, "seeing whether the nodes share the " SHARED_DIR_NAME);
}

/* A job that has run for a while is not ended for a latecomer that lacks the folder. */
static void check_sharing(struct coord *coord)
{
    struct views views = gather_views(coord);
    struct strbuf text;
    coord->sharing.settled = views.count[VISIBILITY_SHARED] > 0;
    bool doubts = !coord->sharing.settled && views.count[VISIBILITY_UNKNOWN] == 0 &&
                  views.alone != NULL && views.other != NULL;
    if (doubts && !coord->sharing.in_doubt)
        coord->sharing.doubted_ms = coord->now_ms;
    coord->sharing.in_doubt = doubts;
    /* The doubt is confirmed only once each node has looked again. */
    EACH (node, &coord->membership, nodes)
        doubts &= !node_is_member(node) || node->sent_at_ms > coord->sharing.doubted_ms +
                                                                  MARK_LOOK_MS +
                                                                  node->heartbeat->mark_age_ms;
    if (!doubts)
        return;
    coord->sharing.settled = true;
    strbuf_set(
        &text,
        "the " SHARED_DIR_NAME
        " %s is not shared: %s does not see what %s writes there, so that copy "
        "would be lost with one node. Mount one folder on every node, or leave the flag out to "
        "have the copy kept on the coordinator's machine",
        coord->job.record.shared_dir, views.other->name, views.alone->name);
    if (!coord->job.started) {
        lifecycle_conclude(coord, JOB_FAILED, false, text.text);
    } else if (coord->job.started_here &&
               coord->now_ms < coord->job.started_at_ms + LONG_DEADLINE_MS) {
        lifecycle_fail_after_stop(coord, text.text);
        lifecycle_request_stop(coord);
    } else {
        events_emit(coord, EVENT_CHECKPOINT_PROBLEM, views.other->name, NULL, "%s", text.text);
    }
}

const struct node *shared_dir_advance(struct coord *coord)
{
    struct shared_dir *shared_dir = &coord->shared_dir;
    if (coord->job.record.shared_dir == NULL || coord->replication.closed ||
        !nodes_have_all_reported(coord))
        return NULL;
    if (shared_dir_mark(coord).path != NULL)
        check_sharing(coord);
    struct node *writer = nodes_find(coord, shared_dir->writer);
    const struct inventory *storage = copy_index_storage(coord, writer, STORAGE_SHARED);
    if (storage == NULL || inventory_is_healthy(storage))
        shared_dir->healthy_at_ms = coord->now_ms;
    bool in_trouble = coord->now_ms >= shared_dir->healthy_at_ms + TURN_MS;
    struct node *best = NULL;
    int best_fitness = 0;
    uint32_t start = writer == NULL ? 0 : (uint32_t)(writer - coord->membership.nodes);
    for (uint32_t i = 0; i < coord->membership.nodes_count; i++) {
        struct node *node = &coord->membership.nodes[(start + i) % coord->membership.nodes_count];
        if (fitness(coord, node, in_trouble) > best_fitness)
            best_fitness = fitness(coord, best = node, in_trouble);
    }
    if (best == writer)
        return NULL;
    *shared_dir =
        (struct shared_dir){best == NULL ? 0 : best->incarnation, coord->now_ms, coord->now_ms + 1};
    context_request_reconcile(coord);
    return best;
}
