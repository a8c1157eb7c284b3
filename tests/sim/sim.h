/* sim.h: a whole cluster in one process, from one seed, on virtual time.
 *
 * The coordinator, the brokers, the workers' loops, the checkpoint stores and the codec are the
 * real ones. The network, the clock, the processes, the GPUs and the disks are doubles. */
#ifndef TEST_SIM_H
#define TEST_SIM_H

#include "broker/broker.h"
#include "checkpoint/store/store.h"
#include "coord/coord.h"
#include "coord/election/election.h"
#include "tests/support/chance.h"
#include "tests/support/memory_disk.h"
#include "worker/loop/loop.h"

enum { SIM_NODES = 5, SIM_WORKERS = 3, SIM_STEPS = 40, SIM_ROWS = 11, BALLAST_PERIOD = 251 };

enum { SIM_RANKS = 24, SIM_SLOTS = 12, SIM_MICRO_BATCH = 4, SIM_SHARDS = 30 };

enum { SIM_COUNTS = SIM_STEPS * SIM_SLOTS };

/* Seeds are in sync mode, then in async mode, and then have local steps. In the upper half of each
 * mode's, the job is in a place. */
enum { FIRST_ASYNC_SEED = 1000001, FIRST_LOCAL_SEED = 2000001, SEEDS_WITHOUT_PLACE = 500000 };

/* A folder's id is its node's number and 1, and so much more each time that its disk is replaced.
 */
enum { SIM_FOLDERS = 8 };

#define FIRST_JOB_ID ((uint64_t)77 << RUN_ID_BITS)

/* The state of the toy model that is trained. */
struct model {
    float dense[4], rows[SIM_ROWS];
};

/* Events for an earlier life of a process are dropped, and those for a paused one are put off. */
struct life {
    bool alive;
    uint64_t number, paused_until_ms;
    uint64_t wake_at_ms;
    uint64_t last_in_ms, last_out_ms; /* Local sockets keep their order. */
};

struct sim_gpu {
    struct device device;
    struct sim *sim;
    struct sim_worker *worker;
    uint64_t id; /* Of its communicator, or 0. */
    uint32_t rank, size;
    bool connected, errs;
    bool stuck; /* In an abort, for good. */
    bool hangs; /* In a pass, for good. */
    struct collective_call *calls;
    uint32_t calls_count;
};

/* Where a worker is in the maps of a step; see sharing.c. */
enum sharing_stage { PLAIN_MAP, LEADERS_OWN_MAP, PUTTING, GETTING, REPORTING };

/* What a worker does once it has merged. */
enum sequel { NO_SEQUEL, THEN_GO_ON, THEN_MAP, THEN_SECURE, THEN_DEPART };

struct sim_worker {
    struct life life;
    struct sim_node *node;
    uint32_t index;
    struct loop loop;
    struct state state;
    struct sim_gpu gpu;
    struct model model;
    float *ballast;
    struct marks *marks; /* The model in async mode. */
    bool quitting, securing;
    enum sequel sequel;
    enum sharing_stage sharing_stage;
    uint32_t objects_read;
    bool computing;
    bool overshot; /* It has added too much in this slot. */
    uint32_t corrections;
    struct spec spec; /* Its world size is a part of it. */
    struct segment segments[5];
    uint64_t shape[2];
    bool offered; /* The next batch of its own stream, in this step. */
    uint64_t slow_until_ms;
    uint64_t channel_life; /* The life that the broker has a channel to, or 0. */
};

struct sim_service {
    struct life life;
    struct store *store;
    struct pool pool;
    struct outbox outbox;
};

/* One direction of a TCP connection. Making a new one drops what is queued. */
struct connection {
    uint64_t link_busy_until_us; /* In the main one: for the data of all that link's. */
    uint64_t number, busy_until_us;
    bool is_dead; /* It loses everything, as when a router has forgotten it. */
};

/* How far a transfer's sender has come. */
struct sim_ticket {
    uint64_t id, sent;
};

struct sim_coord {
    struct life life; /* It comes first, so that an event's life names the coordinator. */
    struct coord *machine;
    struct outbox outbox;
    bool is_serving;
    /* The rest is for a job in a place. */
    struct sim_node *host;
    struct candidacy candidacy;
    struct term held, sent;
    struct message *queued, *writing; /* Maps, and then a record. */
    bool is_failing;
};

/* A machine's `paceline join`. */
struct sim_join {
    struct life life;
    struct election election;
    struct sim_coord coord;
    struct term followed;
    uint64_t told_term; /* The last that the broker has been told of. */
    struct term found;  /* By the read that is under way. */
    uint64_t age_ms;
    uint64_t met_life; /* The broker's last that has met a coordinator. */
    bool is_retired;
    uint64_t retired_at_ms, no_place_until_ms, writes_hang_until_ms;
};

struct sim_place {
    struct term term; /* The record itself is the database's. */
    uint64_t written_at_ms, away_until_ms, slow_until_ms;
    uint32_t lost_answer_percent;
    uint32_t terms, reads;
};

/* Who has announced a plan's number. */
struct seen_plan {
    uint32_t number;
    uint64_t term;
};

struct sim_node {
    struct sim_join join;
    struct sim_coord *coord; /* The one that it dials. */
    struct life life;
    struct connection to_coord, from_coord;
    struct connection to_peers[SIM_NODES + 1][LINK_CONNECTIONS]; /* The last peer is the archive. */
    struct sim_service services[STORAGE_KINDS];
    char name[MAX_NODE_NAME + 1];
    uint64_t incarnation;
    uint64_t deaf_until_ms, mute_until_ms, drained_life;
    uint64_t crashes_in;              /* File operations, unless it is 0. */
    uint64_t cut_until_ms[SIM_NODES]; /* What it sends to each peer is lost. */
    struct broker *broker;
    struct sim_worker workers[SIM_WORKERS];
    uint32_t workers_count;
    struct memory_disk disk;
    struct outbox outbox;
    enum { MOUNT_WORKS, MOUNT_FAILS, MOUNT_HANGS } mount; /* Of the shared dir, for its mark. */
    bool finished, has_gpus;
};

enum sim_event_kind {
    SIM_COORD_START,
    SIM_COORD_EVENT,
    SIM_DATABASE_WRITE,
    SIM_NODE_START,
    SIM_BROKER_EVENT,
    SIM_SERVICE_START,
    SIM_SERVICE_MESSAGE,
    SIM_SERVICE_KILL,
    SIM_WORKER_START,
    SIM_WORKER_MESSAGE,
    SIM_WORKER_COMPUTED,
    SIM_WORKER_WOKEN,
    SIM_WORKER_KILL,
    SIM_FAULT,
    SIM_DISK_REPAIRED,
    /* place.c handles these. */
    SIM_MACHINE_START,
    SIM_JOIN_TICK,
    SIM_JOIN_EVENT,
    SIM_TERM,
    SIM_PLACE_READ,
    SIM_PLACE_WRITE,
    SIM_PLACE_ANSWER,
};

struct sim_event {
    uint64_t at_ms, order;
    enum sim_event_kind kind;
    struct life *life; /* NULL if it is for no process. */
    uint64_t life_number;
    struct connection *connection; /* On which it comes, or NULL. */
    uint64_t connection_number;
    struct sim_node *node;
    struct sim_worker *worker;
    struct memory_disk *disk;
    enum storage_kind storage;
    struct message *message; /* Owned. */
    struct broker_event broker;
    struct coord_event coord;
    struct sim_coord *writer;
    enum election_event_kind election;
    uint64_t write; /* Which of its writes arrives, or 0 if the answer to one is lost. */
};

/* What a seed allows. Each has the faults of those before it. */
enum severity {
    LASTING,    /* Nothing ends, but one worker or link may never recover. */
    HARMLESS,   /* No fault may lose a step. */
    LETHAL,     /* Kills may take the last copy of the state. */
    CORRUPTING, /* So may crashes and hangs, and files rot. */
};

/* The values of a map, as the first worker to have them saw them. */
struct seen_map {
    struct map_key key;
    uint64_t digest;
};

/* The weights of a merged state, as the first worker to have them saw them. */
struct seen_state {
    struct state_version version;
    uint64_t digest;
};

struct sim_stream {
    bool is_used, is_short, looks_ahead;
    uint64_t lengths[SIM_SHARDS];
    uint64_t samples[SIM_STEPS][SIM_SLOTS][SIM_MICRO_BATCH]; /* 0 past the last. */
};

struct scenario {
    const char *name;
    void (*play)(struct sim *sim);
};

struct sim {
    uint64_t seed;
    const struct scenario *scenario; /* NULL if the cluster and its faults are random. */
    char *story;                     /* What has been traced since a scenario last struck. */
    uint64_t ballast_size;           /* If it is not left to chance. */
    struct chance chance;
    bool verbose;
    uint64_t now_ms, orders, events_now;
    struct sim_event *heap;
    uint32_t heap_count;

    struct job_options options;
    struct spec spec;
    struct segment segments[5];
    uint64_t shapes[5];
    struct sim_stream stream; /* A sharded one. */
    uint64_t own_batches;     /* If not 0, each rank's own stream has so many. */
    bool has_spare;
    uint64_t length; /* In steps, unless each worker has its own stream. */
    struct model reference[SIM_STEPS + 1];
    float *ballast_gradient;
    uint8_t *padding; /* State that no step changes, shared by all workers. */
    uint64_t padding_size;
    struct reducer reducer;

    struct sim_coord own_coord;    /* Unless the job is in a place. */
    struct sim_coord *coordinator; /* That one, or the last to have begun a term. */
    bool has_place, has_wiped_disk;
    bool is_cut_short; /* By an error that is fair, and that no double acts out. */
    struct sim_place place;
    struct seen_plan *seen_plans;
    uint32_t seen_plans_count;
    struct message *record, *maps; /* What the database holds. */
    struct sim_node nodes[SIM_NODES];
    uint32_t nodes_count;
    struct sim_node archive; /* It lives and dies with the coordinator. */
    bool has_shared_dir;
    bool has_bucket; /* The coordinator takes that dir for one. Its files are the same. */
    uint32_t shared_requests[MSG_COUNT]; /* The requests of each type that its services have had. */
    struct memory_disk shared_dir;       /* Which all nodes share. */
    uint64_t job_id;
    uint64_t step_of_lost_database; /* Its newest checkpoint's, until another database has one. */

    uint64_t calm_at_ms; /* Faults end. */
    uint32_t loss_percent;
    uint64_t bytes_per_second, latency_ms; /* Of each node's link. 0 for no limit. */
    bool limits_each_flow;                 /* That rate is each connection's. */
    bool drops_chunks; /* As where packets are too large for the path. TCP then sticks. */
    uint32_t refused_connections; /* A bit for each of a link's that can no longer be made. */
    uint64_t window;
    struct sim_ticket *tickets;
    uint32_t tickets_count;
    enum severity severity;
    bool may_stop, has_lasting_fault;
    uint64_t log_bytes;     /* If not 0, so few that logs are as short as a large model's. */
    uint64_t largest_chunk; /* If not 0, so small that there are early sends. */
    bool has_slow_worker;
    bool has_frozen;       /* The state has a frozen tensor. */
    uint64_t refreeze_at;  /* If not 0, that changes in this step all the same. */
    uint64_t thaw_at;      /* If not 0, the ballast is frozen, and has a gradient from this step. */
    uint32_t largest_pass; /* The cap that workers have last been given. */
    uint32_t leave_percent, depart_percent, map_every;
    uint64_t stop_at; /* Where the leader, or with `all_stop` each worker, stops the job. */
    bool all_stop, stop_is_final;
    const char *rates[SIM_NODES]; /* A setting of each node's workers, or NULL for none. */
    uint32_t leaders_at_exit;     /* Workers that have quit, and were told to lead. */
    bool has_typo;                /* Every worker fails before its HELLO. */
    uint64_t *actions_hash;       /* NULL unless it is wanted. */
    uint64_t quit_at;    /* Each worker departs instead of applying the result that leads here. */
    bool quits_abruptly; /* It exits there without leaving the loop. Only in async mode. */
    bool quits_in_doubt; /* It has its copy withheld, and never departs. */
    /* Values are checked after every step until a replica is damaged, and then only those that are
     * saved. If the damaged one may be lost before it is found out, not even those. */
    enum { NO_DAMAGE, DAMAGE_ALONE, DAMAGE_AMONG_FAULTS } damage;
    uint32_t damages;
    bool rounds_unevenly;
    float final_rounded;     /* As the first worker to end had it. */
    uint64_t blow_up_at;     /* The first state whose weights are not finite, or 0. */
    uint64_t quiet_until_ms; /* No fault strikes. */
    struct message *backup;  /* Of the record. */
    uint64_t highest_plan;   /* With a base. */
    bool wiped;              /* The database has been lost, and every process with it. */
    bool forgot;             /* The database has been lost or restored. */
    struct position poison;  /* A slot that crashes whoever gets it. */
    bool may_fail, failed, save_was_hindered, nodes_were_troubled;
    struct save_id *rotten;
    uint32_t rotten_count;
    struct save_id *blemished; /* In some copies. */
    uint32_t blemished_count;
    struct seen_map *seen_maps;
    uint32_t seen_maps_count;
    struct seen_state *seen_states;
    uint32_t seen_states_count;
    uint64_t
        owed_passes; /* A sum over what workers have seen, which only shows that there were some. */
    bool names_maps; /* The maps of a step have names, and pass objects. */
    uint32_t objects_got, objects_missed;
    uint32_t reports, reports_by_others; /* Runs of the leader's call, and those not on a leader. */
    uint64_t last_step;      /* At which workers were told that the job is complete, or NEVER. */
    uint64_t applied_in_run; /* The most steps that this coordinator has been told of. */
    uint64_t furthest;       /* The most steps that a worker has applied. */
    uint64_t faults, crashes;
    uint64_t communicators, nccl_reductions;
    uint64_t finished_at; /* The step at which the job has finished, or NEVER. */
    bool coord_knows_end, coord_trained, coord_has_exited, ended, has_committed;
    /* In async mode: a bit for each batch whose worker was told that it counts. */
    uint64_t confirmed;
    uint32_t unrefused[SIM_STEPS]; /* Pushes of each batch, less those said not to count. */
    bool refounded; /* From a checkpoint, which does not say whose pushes it holds. */
    uint64_t head;
    bool may_lose, has_drained;
    uint64_t short_of_memory_until_ms;
    uint32_t patience_ms; /* The longest that a broker has been told. */
};

static inline bool sim_may_go_back(const struct sim *sim)
{
    return sim->damages > 0 || sim->blow_up_at != 0;
}

static inline bool sim_quits_unmerged(const struct sim *sim)
{
    return sim->spec.local_steps > 0 && sim->quits_in_doubt && sim->seed % 2 == 0;
}

/* The last to leave the loop may have no memory for its copy, or no merged state. */
static inline bool sim_may_leave_unsaved(const struct sim *sim)
{
    return sim->quit_at != 0 && (sim->short_of_memory_until_ms != 0 || sim_quits_unmerged(sim));
}

/* main.c */
extern bool sim_uses_codec;                                      /* See carrier.c. */
struct action *sim_take(struct sim *sim, struct outbox *outbox); /* outbox_take(), for the hash. */
__attribute__((noreturn)) void sim_fail(const struct sim *sim, const char *format, ...)
    PRINTF_LIKE(2, 3);
void sim_trace(struct sim *sim, const char *format, ...) PRINTF_LIKE(2, 3);
void sim_build_cluster(struct sim *sim); /* From the settings. */
bool sim_step(struct sim *sim);          /* Handles an event. False once the job is over. */

/* scenarios/: the last of each list has no name. */
extern const struct scenario database_scenarios[], leaving_scenarios[], links_scenarios[],
    nccl_scenarios[], ranks_scenarios[], replicas_scenarios[], servers_scenarios[],
    place_scenarios[], sharing_scenarios[], silence_scenarios[], starts_scenarios[],
    storage_scenarios[];

/* queue.c */
void sim_after(struct sim *sim, uint64_t delay_ms, struct sim_event event);
bool sim_next(struct sim *sim, struct sim_event *event); /* Moves the clock. */
struct message *sim_decode(const struct sim *sim, const struct action *action);

/* The delay on a local socket, whose last delivery is at `*last_ms`. */
uint64_t sim_local_delay(struct sim *sim, uint64_t *last_ms);

/* network.c */
struct sim_node *network_node(struct sim *sim, uint64_t incarnation);
void network_from_coord(struct sim *sim, struct sim_coord *coord, const struct action *action);
void network_from_node(struct sim *sim, struct sim_node *node, const struct action *action);

/* hosts.c */
void hosts_handle(struct sim *sim, struct sim_event *event);
void hosts_tell_broker(struct sim *sim, struct sim_node *node, uint64_t delay_ms,
                       struct broker_event event);
void hosts_step_broker(struct sim *sim, struct sim_node *node, struct broker_event event);
void hosts_make_coord(struct sim *sim, struct sim_coord *coord); /* From the stored record. */
void hosts_step_coord(struct sim *sim, struct sim_coord *coord, struct coord_event event);
void hosts_end_coord(struct sim *sim, struct sim_coord *coord);
void hosts_forget_coord(struct sim *sim); /* What the checks know of the current one. */
void hosts_kill_coord(struct sim *sim);   /* The current one. */
void hosts_kill_node(struct sim *sim, struct sim_node *node);

/* place.c */
void place_handle(struct sim *sim, const struct sim_event *event);
bool place_read_term(struct disk *disk, const char *path, uint64_t *term, struct error *error);
void place_store(struct sim *sim, struct sim_coord *coord, struct message *message); /* Takes it. */
void place_end_term(struct sim *sim, struct sim_coord *coord);
void place_tell_term(struct sim *sim, struct sim_node *node);
void place_on_coord_exit(struct sim *sim, struct sim_coord *coord);
void place_on_node_exit(struct sim *sim, struct sim_node *node);
void place_lose_machine(struct sim *sim, struct sim_node *node,
                        bool with_disk); /* Another comes. */

/* services.c */
void services_act(struct sim *sim, struct sim_node *node, const struct action *action);
void services_handle(struct sim *sim, const struct sim_event *event);
void services_kill(struct sim *sim, struct sim_node *node, enum storage_kind kind);

/* ledger.c: the database, and what must hold of it. */
void ledger_store(struct sim *sim, struct message *message);
struct memory_disk *ledger_whole_copy(struct sim *sim); /* The shared dir, or the archive's disk. */
void ledger_check_checkpoints(struct sim *sim);
void ledger_check_announcement(struct sim *sim, const struct message *message);
void ledger_check_end(struct sim *sim);
uint64_t ledger_newest_step(const struct record *record); /* 0 if it has no checkpoint. */
const struct record *ledger_record(const struct sim *sim);

/* The fewest intact copies that any share has: on the nodes but `without`, and then on the shared
 * dir.
 */
uint32_t ledger_copies(struct sim *sim, const struct checkpoint *checkpoint,
                       const struct sim_node *without, bool with_shared_dir);
bool ledger_is_rotten(const struct sim *sim, struct save_id id);

/* reference.c: the toy model, and what it must be after each step. */
enum { DENSE, ROWS, BALLAST, BYTES };

struct gradient {
    struct model sum;
    float weight;
    uint64_t row;
};

void reference_prepare(struct sim *sim);
struct gradient reference_gradient(const struct sim *sim, const struct model *model, uint64_t step,
                                   uint32_t slot);
bool reference_is_trusted(const struct sim *sim, bool saved);
float *ballast_new(const struct sim *sim); /* With one more float, which workers round unevenly. */
float *ballast_frozen(const struct sim *sim, float *ballast);
float *ballast_counts(const struct sim *sim, float *ballast); /* See rounds.c. */
void reference_check(const struct sim *sim, const void *model, const float *ballast, uint64_t step);
void model_add(struct model *to, const struct model *from, float factor, float divisor);
void model_describe(const struct sim *sim, struct state *state, struct model *model,
                    float *ballast);

/* stream.c: a sharded stream. */
void stream_prepare(struct sim *sim);
void stream_add_segment(struct sim *sim);
void stream_read_ahead(const struct sim *sim, struct sim_worker *worker);
bool stream_read_pass(const struct sim *sim, struct sim_worker *worker); /* False if it is empty. */
void stream_check_lease(const struct sim *sim, const struct sim_worker *worker,
                        const struct step_lease *lease);
void stream_take_out(const struct sim *sim, struct incoming *incoming); /* Of a checkpoint. */

/* positions.c: the workers' own streams. */
void own_stream_equip(const struct sim *sim, struct sim_worker *worker);
bool own_stream_has_batch(const struct sim *sim, const struct sim_worker *worker);
bool own_stream_begin_step(const struct sim *sim, struct sim_worker *worker); /* False if dry. */
void own_stream_check_result(const struct sim *sim, struct sim_worker *worker);
void own_stream_apply(const struct sim *sim, struct sim_worker *worker);
void own_stream_check_end(const struct sim *sim, const struct sim_worker *worker);

/* servers.c: the same in async mode. */
void servers_prepare(struct sim *sim);
void servers_equip(struct sim *sim, struct sim_worker *worker);
void servers_compute(const struct sim *sim, struct sim_worker *worker);
void servers_push(struct sim *sim, struct sim_worker *worker);
void servers_on_lease(const struct sim *sim, const struct sim_worker *worker);
void servers_on_verdict(struct sim *sim, const struct sim_worker *worker);
void servers_on_end(const struct sim *sim, const struct sim_worker *worker);
void servers_on_node_end(struct sim *sim, const struct sim_node *ending);
void servers_check_checkpoint(const struct sim *sim, struct incoming *incoming, uint64_t step);
void servers_check_plan(struct sim *sim, const struct plan *plan);

/* rounds.c: the same with local steps. */
void rounds_choose_settings(struct sim *sim);
void rounds_prepare(struct sim *sim);
void rounds_equip(const struct sim *sim, struct sim_worker *worker);
void rounds_count_pass(const struct sim *sim, struct loop *loop);
void rounds_apply(const struct sim *sim, struct sim_worker *worker);
void rounds_check_worker(struct sim *sim, struct sim_worker *worker);
void rounds_check_checkpoint(struct sim *sim, struct incoming *incoming,
                             struct state_version version);

/* trainer.c */
void trainer_handle(struct sim *sim, struct sim_event *event);
void trainer_exit(struct sim *sim, struct sim_worker *worker, enum exit_kind exit);
void trainer_preempt(struct sim *sim, struct sim_worker *worker);
void trainer_be_busy(struct sim *sim, struct sim_worker *worker, uint64_t ms);

/* sharing.c */
void sharing_begin(struct sim *sim, struct sim_worker *worker);
void sharing_act(struct sim *sim, struct sim_worker *worker, enum loop_action action);
bool sharing_gathers(const struct sim *sim);
void sharing_add_bytes(const struct sim *sim, struct loop *loop, struct range slots);
void sharing_check_bytes(struct sim *sim, const struct loop *loop);

/* gpus.c */
struct device *gpus_open(struct sim *sim, struct sim_worker *worker); /* NULL if it has none. */
void gpus_close(struct sim_worker *worker);

/* faults.c */
void faults_strike(struct sim *sim);
void faults_inflict(struct sim *sim, const char *name, struct sim_node *node);
void faults_replace_database(struct sim *sim, struct message *record); /* It may be NULL. */
uint64_t faults_memory_available(void);
void faults_watch(const struct sim *sim); /* Before each event. */
void faults_freeze_machine(struct sim_node *node, uint64_t until_ms);
void faults_cut_power(struct sim *sim, struct sim_node *node);

#endif
