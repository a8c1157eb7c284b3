/* Disks and memory that fail a checkpoint. */
#include "broker/checkpoint/storage.h"
#include "broker/context.h"
#include "checkpoint/format/format.h"
#include "common/util/xalloc.h"
#include "tests/sim/timeline.h"

static bool writes_shared_dir(const struct sim_node *node)
{
    return node->life.alive && node->broker->storages[STORAGE_SHARED].path != NULL;
}

static bool lists_on_shared_dir(const struct sim_node *node, uint64_t step)
{
    EACH (stored_copy, storage_inventory(&node->broker->storages[STORAGE_SHARED]), stored_copies)
        if (stored_copy->id.save.state.step == step)
            return true;
    return false;
}

/* The first writer never hears that another has had the shared dir, and has written to it. */
static void shared_dir_changes_hands_twice(struct sim *sim)
{
    struct sim_node *first = &sim->nodes[0];
    struct sim_node *second = &sim->nodes[1];
    sim->has_shared_dir = true;
    sim->has_bucket = false;
    sim->options.checkpoint_every = 10;
    /* The node that is heard first gets the shared dir. */
    second->mute_until_ms = 2000;
    start(sim, "01");
    REACH(saved_step(sim) == 10 && writes_shared_dir(first));
    silence(sim, first);
    REACH(writes_shared_dir(second) && saved_step(sim) == 30 && lists_on_shared_dir(second, 30));
    silence(sim, second);
    REACH(said(sim, "n1 has been silent") && writes_shared_dir(first));
    reconnect(sim, first);
    pass(sim, 2000);
    if (!lists_on_shared_dir(first, 30))
        sim_fail(sim, "n0 does not know what the shared dir has got meanwhile");
    reconnect(sim, second);
}

static void erase_copies(struct sim *sim, struct sim_node *node, struct save_id id)
{
    memory_disk_erase(&node->disk, save_folder_name(id).text);
    services_kill(sim, node, STORAGE_NODE);
}

/* No further save is due before the end. */
static void checkpoint_is_gone(struct sim *sim)
{
    sim->options.checkpoint_every = 21;
    start(sim, "11");
    REACH(saved_step(sim) == 21);
    slow_down(sim);
    REACH(sim->furthest >= 23);
    strike(sim, "erase every copy", "");
    struct save_id id = ledger_record(sim)->checkpoints[0].id;
    *APPEND(sim, rotten) = id;
    EACH (node, sim, nodes)
        erase_copies(sim, node, id);
    EXPECT(saved_step(sim) > 21 && saved_step(sim) < 30);
    EXPECT(said(sim, "the checkpoint of step 21 is gone"));
}

static void shared_dir_is_full_at_the_end(struct sim *sim)
{
    sim->has_shared_dir = true;
    start(sim, "11");
    REACH(sim->furthest == 30);
    strike(sim, "fill the shared dir", "");
    sim->shared_dir.full = sim->save_was_hindered = true;
    EXPECT(sim->failed && saved_step(sim) == SIM_STEPS);
}

static void set_memory(struct sim *sim, bool is_short)
{
    strike(sim, is_short ? "take all memory" : "free the memory", "");
    sim->short_of_memory_until_ms = is_short ? NEVER : 0;
    sim->save_was_hindered = true;
}

/* No later save makes up for the last. */
static void no_memory_for_last_save(struct sim *sim)
{
    sim->padding_size = 64 * KIB;
    start(sim, "11");
    REACH(sim->furthest == 30);
    set_memory(sim, true);
    REACH(sim->furthest == SIM_STEPS);
    EXPECT(said(sim, "has no memory for a copy of its share"));
    pass(sim, 3000);
    set_memory(sim, false);
}

static void no_memory_for_joiner(struct sim *sim)
{
    sim->padding_size = 64 * KIB;
    join_late(sim, "11", 5);
    slow_down(sim);
    set_memory(sim, true);
    EXPECT(said(sim, "a joiner has to wait, because n0.0 has no memory"));
    set_memory(sim, false);
    EXPECT(has_slots(&sim->nodes[1]) && sim->furthest < SIM_STEPS);
}

/* They go at the very moment of the commit, and the job resumes from the coordinator's copy. */
static void every_disk_is_lost(struct sim *sim)
{
    sim->severity = LETHAL;
    sim->options.archive = true;
    sim->options.checkpoint_every = 15;
    start(sim, "11");
    REACH(saved_step(sim) == 15);
    EACH (node, sim, nodes) {
        inflict(sim, "kill_node", node);
        memory_disk_erase(&node->disk, "store/");
    }
    ledger_check_checkpoints(sim);
    EXPECT(said(sim, "from step 15"));
}

/* Its process dies just before a save, which must wait for the next one. */
static void archive_restarts(struct sim *sim)
{
    sim->options.archive = true;
    sim->options.checkpoint_every = 25;
    start(sim, "11");
    REACH(sim->furthest == 10);
    slow_down(sim);
    REACH(sim->furthest == 24);
    strike(sim, "kill the archive", "");
    hosts_kill_node(sim, &sim->archive);
    sim_after(sim, 2 * (uint64_t)SILENCE_MS,
              (struct sim_event){.kind = SIM_NODE_START, .node = &sim->archive});
    REACH(saved_step(sim) >= 25);
    if (said(sim, "but not on the coordinator's machine"))
        sim_fail(sim, "a checkpoint was committed without the coordinator's copy");
}

/* n1 never gets to look for the mark that n0 has left. */
static void look_at_shared_dir_hangs(struct sim *sim)
{
    sim->has_shared_dir = true;
    sim->has_bucket = false;
    sim->nodes[1].mount = MOUNT_HANGS;
    start(sim, "11");
    REACH(sim->nodes[1].life.alive);
    strike(sim, "hang the shared dir on", "n1");
    REACH(sim->nodes[1].broker->mark.look_at_ms == NEVER);
    EXPECT(sim->furthest == SIM_STEPS && !sim->failed);
}

/* n0 is the first to get its mark onto a shared dir that is mounted late. What n1 saw before that
 * proves nothing, although its heartbeats go on. With an odd seed they wait for the coordinator
 * instead. */
static void look_at_shared_dir_is_old(struct sim *sim)
{
    sim->has_shared_dir = true;
    sim->has_bucket = false;
    sim->nodes[0].mount = sim->nodes[1].mount = MOUNT_FAILS;
    start(sim, "11");
    EACH (node, sim, nodes)
        REACH(node->life.alive && node->broker->mark.visibility == VISIBILITY_FAILED);
    REACH(sim->furthest == 1);
    slow_down(sim);
    strike(sim, "mount the shared dir", "");
    sim->nodes[0].mount = sim->nodes[1].mount = MOUNT_WORKS;
    sim->nodes[1].services[STORAGE_NODE].life.paused_until_ms = sim->now_ms + 6000;
    REACH(sim->nodes[0].broker->mark.visibility == VISIBILITY_ALONE);
    pass(sim, HEARTBEAT_MS + 10);
    if (sim->seed % 2 == 1)
        sim->coordinator->life.paused_until_ms = sim->now_ms + 2500;
    EXPECT(sim->furthest == SIM_STEPS && !sim->failed);
}

static void start_with_bucket(struct sim *sim, const char *layout)
{
    sim->has_shared_dir = sim->has_bucket = true;
    sim->options.checkpoint_every = 15;
    start(sim, layout);
}

/* Each node uploads its own share, and then every disk is lost. */
static void nodes_share_a_bucket(struct sim *sim)
{
    sim->severity = LETHAL;
    start_with_bucket(sim, "111");
    REACH(sim->furthest == 13);
    strike(sim, "slow the uploads down", "");
    EACH (node, sim, nodes)
        if (node->broker->storages[STORAGE_SHARED].only_moves)
            node->services[STORAGE_SHARED].life.paused_until_ms = sim->now_ms + 1000;
    REACH(saved_step(sim) == 15);
    if (said(sim, "but not"))
        sim_fail(sim, "a checkpoint was committed before its shares were in the bucket");
    if (sim->shared_requests[MSG_UPLOAD_SHARE] != 2 || sim->shared_requests[MSG_SNAPSHOT] != 1)
        sim_fail(sim, "the bucket's writer has not left the other nodes' shares to them");
    EACH (node, sim, nodes) {
        inflict(sim, "kill_node", node);
        memory_disk_erase(&node->disk, "store/");
    }
    ledger_check_checkpoints(sim);
    EXPECT(said(sim, "from step 15") && sim->furthest == SIM_STEPS);
}

/* The service that uploads is killed in its first upload. */
static void upload_is_cut_short(struct sim *sim)
{
    struct sim_node *node = NULL;
    start_with_bucket(sim, "11");
    REACH(sim->furthest == 10);
    node = &sim->nodes[sim->nodes[1].broker->storages[STORAGE_SHARED].only_moves];
    node->services[STORAGE_SHARED].life.paused_until_ms = sim->now_ms + 60000;
    REACH(node->broker->storages[STORAGE_SHARED].requests != NULL);
    strike(sim, "kill the service that uploads on", node->name);
    services_kill(sim, node, STORAGE_SHARED);
    EXPECT(saved_step(sim) >= 15 && sim->furthest < SIM_STEPS);
    if (said(sim, "but not"))
        sim_fail(sim, "a checkpoint was committed without its copy in the bucket");
}

const struct scenario storage_scenarios[] = {
    {"nodes-share-a-bucket", nodes_share_a_bucket},
    {"upload-is-cut-short", upload_is_cut_short},
    {"shared-dir-changes-hands-twice", shared_dir_changes_hands_twice},
    {"checkpoint-is-gone", checkpoint_is_gone},
    {"shared-dir-is-full-at-the-end", shared_dir_is_full_at_the_end},
    {"no-memory-for-last-save", no_memory_for_last_save},
    {"no-memory-for-joiner", no_memory_for_joiner},
    {"every-disk-is-lost", every_disk_is_lost},
    {"archive-restarts", archive_restarts},
    {"look-at-shared-dir-hangs", look_at_shared_dir_hangs},
    {"look-at-shared-dir-is-old", look_at_shared_dir_is_old},
    {NULL},
};
