/* state.h: the current plan, and the change of plan that is under way. */
#ifndef PACE_COORD_PLAN_STATE_H
#define PACE_COORD_PLAN_STATE_H

#include "common/proto/message.h"

/* Every change of plan goes through these in turn. */
enum phase {
    PHASE_STEADY,
    PHASE_PREPARING, /* A new plan number is being stored. */
    PHASE_FENCING,   /* The brokers are answering the fence. */
    PHASE_STORING,   /* The plan is being stored. */
};

/* Why a plan stops short of the job's end, until that state has been saved. */
enum pause {
    NO_PAUSE,
    PAUSE_TO_LEAVE,      /* Those who have the state are about to go. */
    PAUSE_BEFORE_POISON, /* The next step may crash all who have it. */
    PAUSE_FOR_RANK,      /* The next step needs a rank that is not there. */
};

struct owned_plan {
    struct plan plan;
    struct arena *arena;
    enum pause pause;
    bool exhausted; /* It stops because every stream has run dry. */
    uint64_t announced_at_ms;
};

struct change {
    enum phase phase;
    uint64_t phase_revision; /* The revision that must be stored for the phase to end. */
    uint64_t began_ms;
    uint32_t fence; /* Brokers complete nothing more under plans below this. */
    struct owned_plan current;
    struct owned_plan next; /* It is set only in PHASE_STORING. */
    char *waiting_for;      /* What holds up the change, or NULL. */
    uint32_t told_wait_of;  /* The last fence for which an event has said that. */
    /* The step that is being saved because every worker with a stream departs, or 0. */
    uint64_t all_depart_at;
};

/* The state that a plan starts from, which becomes its `base`, and what follows from the choice. */
struct recovery_point {
    struct state_version version;        /* Its plan is 0 if there is no state. */
    const struct checkpoint *checkpoint; /* Set if the state must be loaded. */
    enum pause pause;
    bool releases;   /* Workers that are retiring may go. */
    bool rolls_back; /* Every live state is taken for corrupt. */
};

struct takeover {
    uint32_t known_plan;    /* The highest number that the record or a node has told of. */
    uint32_t recorded_plan; /* Up to this plan, the lineage says which states are valid. */
    bool took_job;          /* A node had a later plan than the record. */
    bool closed;            /* This coordinator has chosen a recovery point, and so owns the job. */
};

/* The wait for results that are only in a log beyond a broken link. */
struct link_wait {
    uint64_t step, since_ms;
};

struct server_init {
    uint32_t retries; /* How often the init source was replaced before the servers opened. */
};

/* The worker that is to save the servers' state. */
struct saver {
    uint64_t seen_ms; /* When a stopping job last had one. */
    uint64_t node;    /* The incarnation that is to start one, or 0. */
};

#endif
