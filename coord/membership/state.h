/* state.h: the nodes of the job, their ranks, and the restart generation. */
#ifndef PACE_COORD_MEMBERSHIP_STATE_H
#define PACE_COORD_MEMBERSHIP_STATE_H

#include "common/proto/message.h"
#include "coord/checkpoint/state.h"
#include "coord/handlers/state.h"
#include "coord/integrity/state.h"
#include "coord/monitor/state.h"
#include "coord/policy/state.h"

/* The status lists this many of the nodes that have gone. */
enum { DEPARTED_SHOWN = 8 };

struct node {
    char name[MAX_NODE_NAME + 1];
    uint64_t incarnation;
    enum node_state state;
    struct message *message; /* Holds the heartbeat. NULL until this coordinator has had one. */
    const struct heartbeat *heartbeat; /* The latest, or a zeroed one. */
    uint64_t last_heartbeat_ms;        /* When that was read. */
    uint64_t sent_at_ms;               /* When it was sent, by this coordinator's clock. */
    uint64_t heard_at_ms; /* When the node last showed that it hears the coordinator too. */
    bool hung_up; /* Its connection closed at `hung_up_ms`, and it has not been heard since. */
    uint64_t hung_up_ms;
    bool was_long_silent; /* `heard_at_ms` is from before this coordinator began. */
    bool is_inherited;    /* It was a member under the last coordinator. */
    bool had_slots; /* In the last plan with a recovery point, so it may still have that state. */
    struct range ranks;
    bool ranked;            /* Until this is set, `ranks` are those of its last start. */
    bool is_known_as_spare; /* An event has said so. */
    bool drain, dismissed;
    bool excluded; /* It takes no part in steps, because of its broken links. */
    uint32_t exclusions;
    uint64_t excluded_until_ms;

    /* Other folders keep these about the node. They start zeroed with each incarnation. */
    struct node_drift drift;
    struct node_storage storage;
    struct node_balance balance;
    struct node_leavers leavers;
    struct node_history history;
    struct node_replies replies;
};

/* The members are as in struct generation_facts. */
struct generation_state {
    uint32_t number, failures;
    bool fixed, over;
    bool has_loop; /* One of its workers has been admitted to the step loop. */
    uint64_t over_at_ms;
    char *broken;
    char *node_failure; /* What a node did to end the generation, through no worker's fault. */
};

struct membership {
    struct node *nodes; /* Sorted by name. */
    uint32_t nodes_count;
    struct node archive;
    uint64_t departed_nodes;    /* How many have gone and been forgotten. */
    uint64_t job_answer_due_ms; /* Until then, a node's answer to ASK_JOB is awaited. */
    uint32_t world_size;        /* As in struct ranking. */
    uint32_t first_world_size;  /* What that was when this coordinator first gave ranks, or 0. */
    struct generation_state generation;
    uint64_t connectivity_due_ms; /* No node is excluded or readmitted before then. */
};

#endif
