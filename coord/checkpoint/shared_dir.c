/* Which node keeps the --checkpoint-dir. One node writes all of it. A folder that only
 * that node sees would go with the node, so at the start each leaves a mark there and looks for the
 * others'. */
#include "common/util/xalloc.h"
#include "coord/core.h"

/* After this long with a problem another node tries, since the shared dir may be mounted there. */
enum { TURN_MS = 60000 };

bool shared_dir_is_written_by(const struct coord *coord, const struct node *node)
{
    return coord->shared_dir.writer == 0 ? node->heartbeat->storages_count > STORAGE_SHARED
                                         : node->incarnation == coord->shared_dir.writer;
}

uint32_t shared_dir_storages_expected(const struct coord *coord, const struct node *node)
{
    return node_is_member(node) ? 1 + (node->incarnation == coord->shared_dir.writer) : 0;
}

/* Those who stay and are in touch, and of them the servers, which have time to spare. */
static int fitness(const struct coord *coord, const struct node *node, bool in_trouble)
{
    if (!node_is_member(node) || node->message == NULL)
        return 0;
    bool keeps = shared_dir_is_written_by(coord, node);
    if (in_trouble)
        return 1 + 8 * !node->excluded + 4 * (node->state == NODE_UP) + !keeps;
    return 1 + 8 * !node->excluded + 4 * (node->state == NODE_UP) + 2 * keeps +
           (node->heartbeat->workers_count == 0);
}

struct shared_dir_mark shared_dir_mark(const struct coord *coord)
{
    bool wanted = coord->record.shared_dir != NULL && !coord->options.one_machine &&
                  !coord->shared_dir_is_settled && !job_has_ended(coord->outcome);
    return wanted ? (struct shared_dir_mark){coord->record.shared_dir, coord->random}
                  : (struct shared_dir_mark){0};
}

struct sights {
    uint32_t count[VISIBILITY_SHARED + 1];
    const struct node *alone, *other;
};

static struct sights gather_sights(const struct coord *coord)
{
    struct sights sights = {0};
    EACH (node, coord, nodes) {
        if (!node_is_member(node))
            continue;
        enum shared_dir_visibility visibility = node->heartbeat->mark_token == coord->random
                                                    ? node->heartbeat->shared_dir_visibility
                                                    : VISIBILITY_UNKNOWN;
        sights.count[visibility]++;
        if (visibility != VISIBILITY_HUNG)
            *(sights.alone == NULL && visibility == VISIBILITY_ALONE ? &sights.alone
                                                                     : &sights.other) = node;
    }
    return sights;
}

bool shared_dir_is_checked(const struct coord *coord, struct error *why_not)
{
    return shared_dir_mark(coord).path == NULL || count_nodes_up(coord) < 2 ||
           (gather_sights(coord).count[VISIBILITY_UNKNOWN] == 0 &&
            coord->shared_dir_doubted_ms == 0) ||
           FAIL(why_not, "seeing whether the nodes share the " SHARED_DIR_NAME);
}

/* A job that has run for a while is not ended for a latecomer that lacks the folder. */
static void check_sharing(struct coord *coord)
{
    struct sights sights = gather_sights(coord);
    struct strbuf text;
    coord->shared_dir_is_settled = sights.count[VISIBILITY_SHARED] > 0;
    bool doubts = !coord->shared_dir_is_settled && sights.count[VISIBILITY_UNKNOWN] == 0 &&
                  sights.alone != NULL && sights.other != NULL;
    if (!doubts || coord->shared_dir_doubted_ms == 0)
        coord->shared_dir_doubted_ms = doubts ? coord->now_ms : 0;
    /* Each node must have looked again since. */
    EACH (node, coord, nodes)
        doubts &= !node_is_member(node) || node->sent_at_ms > coord->shared_dir_doubted_ms +
                                                                  MARK_LOOK_MS +
                                                                  node->heartbeat->mark_age_ms;
    if (!doubts)
        return;
    coord->shared_dir_is_settled = true;
    strbuf_set(
        &text,
        "the " SHARED_DIR_NAME
        " %s is not shared: %s does not see what %s writes there, so that copy "
        "would be lost with one node. Mount one folder on every node, or leave the flag out to "
        "have the copy kept on the coordinator's machine",
        coord->record.shared_dir, sights.other->name, sights.alone->name);
    if (!coord->started) {
        coord_conclude(coord, JOB_FAILED, false, text.text);
    } else if (coord->started_at_ms != 0 &&
               coord->now_ms < coord->started_at_ms + LONG_DEADLINE_MS) {
        xreplace(&coord->failure_after_stop, "%s", text.text);
        coord_request_stop(coord);
    } else {
        coord_event(coord, EVENT_CHECKPOINT_PROBLEM, sights.other->name, NULL, "%s", text.text);
    }
}

void shared_dir_advance(struct coord *coord)
{
    struct shared_dir *shared_dir = &coord->shared_dir;
    if (coord->record.shared_dir == NULL || coord->replication.closed ||
        !membership_has_heard_all(coord))
        return;
    if (shared_dir_mark(coord).path != NULL)
        check_sharing(coord);
    struct node *writer = find_node(coord, shared_dir->writer);
    const struct inventory *storage = copy_index_storage(coord, writer, STORAGE_SHARED);
    if (storage == NULL || inventory_is_healthy(storage))
        shared_dir->healthy_at_ms = coord->now_ms;
    bool in_trouble = coord->now_ms >= shared_dir->healthy_at_ms + TURN_MS;
    struct node *best = NULL;
    int best_fitness = 0;
    uint32_t start = writer == NULL ? 0 : (uint32_t)(writer - coord->nodes);
    for (uint32_t i = 0; i < coord->nodes_count; i++) {
        struct node *node = &coord->nodes[(start + i) % coord->nodes_count];
        if (fitness(coord, node, in_trouble) > best_fitness)
            best_fitness = fitness(coord, best = node, in_trouble);
    }
    if (best == writer)
        return;
    *shared_dir =
        (struct shared_dir){best == NULL ? 0 : best->incarnation, coord->now_ms, coord->now_ms + 1};
    coord->replication.due_ms = 0;
    if (best != NULL)
        send_heartbeat_reply(coord, best);
}
