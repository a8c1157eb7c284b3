/* core.h: what the files of the coordinator's state machine offer each other. */
#ifndef PACE_COORD_CORE_H
#define PACE_COORD_CORE_H

#include "coord/state.h"

struct recovery_point;

/* coord.c */
bool coord_is_due(struct coord *coord, uint64_t at_ms); /* If not, wakes then. */
void coord_send(struct coord *coord, enum action_kind kind, uint64_t target,
                struct message message);
void coord_event(struct coord *coord, enum event_kind kind, const char *node, const char *worker,
                 const char *format, ...) PRINTF_LIKE(5, 6);
void coord_tell(struct coord *coord, struct event event); /* It adds the step, loss and rate. */
void coord_request_stop(struct coord *coord);

/* Settles how the job ends, unless that is settled. It takes effect with the next plan. */
void coord_conclude(struct coord *coord, enum job_state outcome, bool with_state,
                    const char *reason);

/* Marks the record as changed. Returns the revision that will hold the change. */
uint64_t coord_revise(struct coord *coord);

/* balance.c: how many slots each worker gets. */
enum { USUAL_SLOWNESS = 100 };

struct allotment {
    uint16_t slowness; /* The time that it takes for a slot. Not 0. */
    uint32_t slots;
};

/* So that the last is done soonest. Each gets at least one, and the first get what is left over. */
void balance_assign(struct allotment *allotments, uint32_t count, uint32_t slots);
void balance_advance(struct coord *coord);

/* nodes.c: who is there. */
void membership_restore(struct coord *coord, const struct record *record);
void membership_on_heartbeat(struct coord *coord, struct message *message);
void membership_expect(struct coord *coord, struct member member); /* As up until it is silent. */
void membership_clear(struct coord *coord);
void membership_take_events(struct coord *coord, struct node *node);
void membership_on_hangup(struct coord *coord, uint64_t incarnation);
void membership_drain(struct coord *coord, const char *name);
bool membership_has_heard_all(const struct coord *coord);
void send_heartbeat_reply(struct coord *coord, const struct node *node);
void membership_discount_absence(struct coord *coord, uint64_t last_step_ms);
void membership_advance(struct coord *coord);
struct node *find_node(const struct coord *coord, uint64_t incarnation);
uint32_t count_nodes_up(const struct coord *coord);
bool any_worker_has_applied(const struct coord *coord, struct state_version name); /* Any worker. */

static inline bool node_is_up(const struct node *node)
{
    return node->state <= NODE_DRAINING;
}

/* Up, and not on its way out. */
static inline bool node_is_member(const struct node *node)
{
    return node_is_up(node) && !node->dismissed;
}

/* A member that takes part in steps. */
static inline bool node_is_connected(const struct node *node)
{
    return node_is_member(node) && !node->excluded;
}

static inline bool node_is_leaving(const struct node *node)
{
    return node->state == NODE_DRAINING && node->handed_on;
}

/* Whose states and logs count, from the widest filter in. */
enum filter {
    MEMBERS,
    CONNECTED,
    STAYING,    /* Not draining or retiring. */
    DEPENDABLE, /* And answering. */
};

static inline bool node_is_in(const struct node *node, enum filter filter)
{
    return node_is_member(node) && (filter < CONNECTED || !node->excluded) &&
           (filter < STAYING || !node_is_leaving(node));
}

/* A job keeps its mode until its nodes end, even if its coordinator is restarted with another. */
static inline bool coord_is_async(const struct coord *coord)
{
    return coord->spec_digest != 0 ? coord->record.spec.async : coord->options.async;
}

/* archive.c: the coordinator's own copy of the checkpoints. */
void archive_begin(struct coord *coord);
void archive_on_heartbeat(struct coord *coord, struct message *message);
void archive_advance(struct coord *coord);
bool archive_is_expected(const struct coord *coord);    /* It is away, and is waited for. */
const char *archive_problem(const struct coord *coord); /* NULL unless it stays away. */

static inline struct node *next_with_disk(const struct coord *coord, const struct node *node)
{
    if (node == &coord->archive)
        return NULL;
    uint32_t index = node == NULL ? 0 : (uint32_t)(node - coord->nodes) + 1;
    return index < coord->nodes_count ? &coord->nodes[index] : (struct node *)&coord->archive;
}

/* Loops over the nodes, and then the archive. */
#define EACH_WITH_DISK(node, coord)                                                                \
    for (struct node *node = next_with_disk(coord, NULL); node != NULL;                            \
         node = next_with_disk(coord, node))

/* stragglers.c: who has kept the others waiting for too long. */
uint64_t patience_ms(const struct coord *coord);
uint64_t patience_with_silence_ms(const struct coord *coord); /* Of a node. */

/* How the current step, or the last save, stands among the slot holders. */
struct step_progress {
    uint64_t patience_ms;
    uint32_t holders, done;
    uint64_t first_done_ms, half_done_ms;
    bool spare; /* A follower is ready to take over from a sole holder. */
};

struct step_progress stragglers_step_progress(const struct coord *coord);

/* When a slot holder becomes late, or NEVER. */
uint64_t straggler_deadline(const struct coord *coord, const struct step_progress *step_progress,
                            const struct node *node, uint32_t index);

/* Whether some slot holder is late, or has left the loop or run dry while another could go on. */
bool stragglers_are_overdue(struct coord *coord);

/* It has left the loop, or is leaving commands unanswered. */
static inline bool worker_is_absent(const struct worker_heartbeat *worker, uint64_t patience_ms)
{
    return worker->liveness.away || worker->liveness.quiet_ms > patience_ms;
}

/* ranks.c: the number with which each worker is started. */
void ranks_on_heartbeat(struct coord *coord, struct node *node);
void ranks_advance(struct coord *coord);
void ranks_fill_vacancies(struct coord *coord); /* With spares, between rounds. */

/* It has no nodes if the reader needs no new one. The caller frees them. */
struct rank_table ranks_rank_table(const struct coord *coord);

/* generation.c: jobs whose workers restart together. */
void generation_on_heartbeat(struct coord *coord, const struct node *node);
void generation_on_latecomer(struct coord *coord, const struct node *node);
void generation_advance(struct coord *coord);
bool ranks_are_fixed(const struct coord *coord);
bool generation_is_changing(const struct coord *coord); /* Workers that are gone will be back. */
bool generation_explain_wait(const struct coord *coord, struct error *reason);
void generations_clear(struct generation_state *generation);

/* streams.c: workers that bring their own batches. */
void streams_advance(struct coord *coord);
bool streams_explain_wait(const struct coord *coord, struct error *reason);

/* connectivity.c: nodes that cannot reach each other. */
void connectivity_advance(struct coord *coord);
void connectivity_readmit_all(struct coord *coord);

/* poison.c: steps that crash whoever runs them. */
void poison_on_node_event(struct coord *coord, const struct node *node,
                          const struct node_event *node_event);
void poison_on_setback(struct coord *coord, uint64_t base_step);
void poison_advance(struct coord *coord);
void poison_clear(struct poison *poison);

/* The step at which a plan with this base must pause, or NEVER. */
uint64_t poison_presave_step(const struct coord *coord, uint64_t base_step);

/* In async mode: the job is to fail, once its state has been saved. */
bool poison_is_fatal(const struct coord *coord);
void poison_fail_job(struct coord *coord);

/* Why the job fails, if a slot has a part in that. The caller frees it. Otherwise NULL. */
char *poison_describe(const struct coord *coord);

/* drift.c: replicas that differ. */
void drift_on_heartbeat(struct coord *coord, const struct node *node);
void drift_advance(struct coord *coord);
void drift_clear(struct drift *drift);

/* Nodes that saved by themselves and left took their fingerprints along, but not the files. */
void drift_compare_files(struct coord *coord);

/* Whether all who had slots have been seen to hold the state that was saved. */
bool drift_approves(const struct coord *coord, struct save_id id);
bool drift_leavers_agree(const struct coord *coord, struct state_version state); /* At least two. */
bool drift_doubts(const struct coord *coord, uint64_t step); /* It, or one before it, is corrupt. */

/* rollback.c: going back from states that are corrupt. */
struct damage {
    uint64_t step;
    struct range entries;
    const char *text; /* Who differs, and in what. */
};

/* Nothing since the newest checkpoint may be kept, and the job must go on before it ends. */
void rollback_distrust(struct coord *coord);
void rollback_on_damage(struct coord *coord, const struct damage *damage);
void rollback_on_not_finite(struct coord *coord, const struct node *node,
                            const struct fingerprint *fingerprint);
void rollback_on_node_event(struct coord *coord, const struct node_event *node_event);
void rollback_on_commit(struct coord *coord);

/* takeover.c: nodes that know more of the job than the database does. */
bool recovery_admits(struct coord *coord, const struct message *message); /* A report. */
void recovery_on_job(struct coord *coord, const struct message *message);
bool recovery_is_asking(const struct coord *coord);

/* outcome.c: whether an ended job may count as a success. */
void outcome_on_progress(struct coord *coord);
void outcome_on_plan(struct coord *coord, struct recovery_point base);
void outcome_review(struct coord *coord); /* Before the plan that announces it. */
bool outcome_awaits_shared_dir(const struct coord *coord);
bool outcome_is_final(struct coord *coord); /* After the workers have gone. */

/* leavers.c: workers that leave the loop, and may be the last with the state. */
void leavers_on_heartbeat(struct coord *coord, const struct node *node);

/* False while a worker that leaves with this state has yet to show that it agrees. */
bool leavers_have_voted(const struct coord *coord, struct state_version state);

/* maps.c: see common/proto/map.h. */
void maps_restore(struct coord *coord, const struct message *stored, bool forget);
void maps_take_ask(struct coord *coord, const struct message *message);
void maps_on_stored(struct coord *coord);
void maps_clear(struct maps *maps);

/* False unless a worker is running a call that others wait for. */
bool maps_explain_wait(const struct coord *coord, struct error *reason);

/* admission.c: when the job starts, with which spec, and when it has nobody left. */
void admission_adopt(struct coord *coord, const struct spec *spec);
void admission_on_spec(struct coord *coord, const struct message *message);
bool admission_may_start(struct coord *coord, struct error *why_not);
uint64_t admission_resume_from(const struct coord *coord); /* If it is yet to be obeyed, or 0. */
void admission_advance(struct coord *coord);

/* Whether workers with `spec` can go on from that step of a job. */
bool admission_can_resume(const struct coord *coord, const struct spec *job,
                          const struct spec *spec, uint64_t step, struct error *error);

/* import.c: checkpoints that the database does not know. */
bool import_settle(struct coord *coord); /* False while the job must not start. */
void import_take_durable(struct coord *coord);
void import_on_manifest(struct coord *coord, const struct manifest_info *manifest);
void import_warn_of_foreign(struct coord *coord, struct node *node);

/* change.c: the one path for every change of plan. */
void change_advance(struct coord *coord);

/* What the current plan says of a worker as it is now, or NULL. */
const struct plan_worker *change_planned(const struct coord *coord, const struct node *node,
                                         uint32_t index);
/* The coordinator's plans have their nodes by name. The second accepts NULL. */
const struct plan_node *planned_node(const struct plan *plan, const char *name,
                                     uint64_t incarnation);
const struct plan_worker *planned_worker(const struct plan_node *node, uint32_t index,
                                         uint32_t start);
bool change_send_plan(struct coord *coord, struct node *node); /* False if it is not in it. */
uint32_t plan_holders(const struct plan *plan);
bool change_can_use(const struct worker_heartbeat *worker, struct state_version base);
bool change_has_slots(const struct coord *coord, const struct node *node, uint32_t index);

/* plan_events.c: tells how `next` differs from `current`. */
void plan_events_emit(struct coord *coord, struct recovery_point base);
uint32_t plan_count_workers(const struct coord *coord, const struct plan *plan);

/* recovery_point.c: the last step that stands. */
struct recovery_point {
    struct state_version version;        /* No state if its plan is 0. */
    const struct checkpoint *checkpoint; /* If no live worker can reach it. */
    enum pause pause;
    bool releases;   /* Workers that are retiring may go. */
    bool rolls_back; /* Every live state is taken for corrupt. */
};

/* False if it must wait, as `waiting_for` then says. May conclude the job. */
bool recovery_point_choose(struct coord *coord, struct recovery_point *base);

/* The highest step that replay can reach from a valid state. */
uint64_t replay_reach(const struct coord *coord, const struct worker_heartbeat *worker);

/* The number of the last plan that had a base, or 0. */
uint32_t last_plan_with_base(const struct coord *coord);

/* planner.c: who does what. `plan` has its number, and gets memory from `arena`. */
void planner_fill(struct coord *coord, struct recovery_point base, struct plan *plan,
                  struct arena *arena);

/* mode_ps.c: async mode's servers. */
void shards_fill(struct coord *coord, struct recovery_point base, struct plan *plan);
void shards_advance(struct coord *coord);
uint32_t shards_count_workers(const struct coord *coord);
uint64_t shards_staleness(const struct coord *coord);

/* Of the furthest state that the frozen nodes can reach with every stripe, or NULL. */
const struct commit_log *shards_best_commit_log(const struct coord *coord, enum filter filter);
bool shards_node_has_any(const struct coord *coord, const struct node *node); /* That stand. */
bool shards_are_open(const struct coord *coord); /* Each is in its place. */
bool shards_can_spare(const struct coord *coord, const struct node *spared);
/* With every worker gone: the node that is to start one to save the servers' state, or 0. */
uint64_t shards_choose_saver(const struct coord *coord);
bool shards_need_init_source(const struct coord *coord);
bool shards_explain_wait(const struct coord *coord, struct error *reason);

/* copy_index.c: the copies that the nodes have reported. */
void copy_index_on_heartbeat(struct coord *coord, struct node *node);
struct copies copy_index_of(const struct coord *coord, struct share_id id);

/* NULL unless the node is a member, and has that storage. */
const struct inventory *copy_index_storage(const struct coord *coord, const struct node *node,
                                           enum storage_kind kind);
struct node *copy_index_node(const struct coord *coord, const struct copy *copy);

static inline bool inventory_is_healthy(const struct inventory *inventory)
{
    return inventory != NULL && !text_is_set(inventory->problem);
}

/* Whether the copy is a sealed one of the checkpoint's share, and can be asked for. */
bool copy_index_counts(const struct coord *coord, const struct copy *copy,
                       const struct checkpoint *checkpoint);

/* The best node from which to load a share, which is `preferred` if that is as good. Or 0. */
uint64_t copy_index_holder(const struct coord *coord, const struct checkpoint *checkpoint,
                           uint32_t share, uint64_t preferred);

bool copy_index_has_whole(const struct coord *coord, const struct checkpoint *checkpoint);

/* False, naming one, unless every member has looked through its folders. With `lenient`, a storage
 * that has failed to is not waited for. */
bool copy_index_is_complete(const struct coord *coord, bool lenient, struct error *why_not);

/* replication.c: orders copies and manifests until each checkpoint is whole, and then publishes it.
 */

/* For the steps of struct replication. */
static inline void raise_to(uint64_t *highest, uint64_t step)
{
    *highest = *highest == NEVER ? step : max_u64(*highest, step);
}

void replication_advance(struct coord *coord);
bool replication_is_idle(const struct coord *coord);       /* The nodes may go. */
bool replication_may_find_more(const struct coord *coord); /* With steps that seem to be unsaved. */

/* placements.c: where the record says that a checkpoint's copies are. */
bool placements_are_on_shared_dir(const struct checkpoint *checkpoint);
bool placements_lack_a_share(const struct coord *coord,
                             const struct checkpoint *checkpoint); /* All have been searched. */
void placements_note_absence(struct coord *coord, struct checkpoint *checkpoint, bool absent);
void placements_update(struct coord *coord, struct checkpoint *checkpoint);
void placements_tell_losses(struct coord *coord, struct checkpoint *checkpoint, bool repairing,
                            bool whole);

/* For a share without a intact copy. False if it is damaged wherever it may be. */
bool placements_explain_absence(const struct coord *coord, const struct checkpoint *checkpoint,
                                uint32_t share, struct error *reason);

/* commit.c: the record's checkpoints. */
const struct checkpoint *checkpoints_newest(const struct coord *coord);
struct checkpoint *checkpoints_append(struct coord *coord,
                                      const struct checkpoint *checkpoint); /* A copy. */
void commit_checkpoint(struct coord *coord, const struct checkpoint *checkpoint,
                       const char *shortfall);
const struct checkpoint *checkpoints_newest_whole(const struct coord *coord); /* Not gone. */
uint64_t checkpoints_saved_step(const struct coord *coord); /* That one's, or 0. */
void checkpoints_drop(struct coord *coord, const struct checkpoint *checkpoint);
void checkpoints_withdraw_above(struct coord *coord, uint64_t step);
void checkpoints_trim(struct coord *coord); /* To --keep. */
void remember_run(struct coord *coord, uint64_t run_id);
void begin_run(struct coord *coord);
bool knows_run(const struct coord *coord, uint64_t run_id);
void checkpoints_clear(struct coord *coord);
void checkpoint_forget_placements(struct checkpoint *checkpoint);

/* schedule.c: when to save. */
void schedule_ask(struct coord *coord, uint64_t step);
void schedule_on_heartbeat(struct coord *coord, const struct node *node);
void schedule_on_commit(struct coord *coord);
const char *schedule_memory_problem(const struct coord *coord); /* Of any save, or NULL. */
bool schedule_lacks_memory(const struct coord *coord); /* For a save of the current plan. */
bool schedule_needs_change(struct coord *coord);
void schedule_fill(struct coord *coord, struct plan *plan, bool writer_lost);

/* shared_dir.c: which node keeps the --checkpoint-dir. */
void shared_dir_advance(struct coord *coord);
struct shared_dir_mark
shared_dir_mark(const struct coord *coord); /* For a node's heartbeat reply. */
bool shared_dir_is_checked(const struct coord *coord, struct error *why_not);

/* Until one is chosen, as after a restart, a node that has the shared dir open keeps it. */
bool shared_dir_is_written_by(const struct coord *coord, const struct node *node);

/* How many kinds of storage a node should report: none unless it is a member. */
uint32_t shared_dir_storages_expected(const struct coord *coord, const struct node *node);

/* requests.c: the `paceline checkpoint` commands. */
void catalog_on_message(struct coord *coord, const struct message *message, uint64_t from);

/* The stored list, and any that a client has pinned. The caller frees its saves. */
struct keep catalog_keep(const struct coord *coord);

/* status.c: the status. */
void progress_on_heartbeat(struct coord *coord, const struct node *node);
void progress_on_plan(struct coord *coord);
struct status status_build(struct coord *coord, bool for_record, struct arena *arena);
enum worker_state worker_state_of(const struct node *node, uint32_t index);
const char *arena_copy_text(struct arena *arena, const char *text);

/* downloads.c: states and shares on their way to nodes, for the status. */
void downloads_describe(const struct coord *coord, struct status *status, struct arena *arena);
bool downloads_explain_wait(const struct coord *coord, struct error *reason);  /* Of the step. */
void downloads_explain_stall(const struct coord *coord, struct error *reason); /* Of a joiner. */

/* bottleneck.c: what holds up a job that is moving. */
struct bottleneck bottleneck_find(const struct coord *coord, struct arena *arena);
double busy_share(struct time_spent time_spent); /* NaN without any. */

/* goodput.c: the time that went into steps that stood. */
void goodput_restore(struct coord *coord); /* From the history. */
void goodput_on_plan(struct coord *coord);
void goodput_on_step(struct coord *coord, const struct node *node); /* That moves the head. */
void goodput_close(struct coord *coord, uint64_t step);             /* The last that stands. */
void goodput_describe(const struct coord *coord, struct status *status);

/* faults.c: cause, action and cost. */
void faults_on_event(struct coord *coord, const struct event *event);
void faults_on_recovery(struct coord *coord, double lost_ms);
void faults_on_end(struct coord *coord);
void faults_advance(struct coord *coord);

/* history.c: the curves, and the workers' changes of state. */
void history_begin(struct coord *coord, const struct history *stored, bool new_run);
void history_on_heartbeat(struct coord *coord, struct node *node);
void history_on_node(struct coord *coord, struct node *node); /* Whose state may have changed. */
void history_on_plan(struct coord *coord, bool from_nothing);
void history_advance(struct coord *coord);
void history_describe(const struct coord *coord, struct status *status, struct arena *arena);

#endif
