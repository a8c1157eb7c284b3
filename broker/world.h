/* world.h: the state of the workers' groups, and what the files that run them offer each other.
 *
 * The *world* is the ranks of one roll, and a *team* is a broker's side of one group. Each broker
 * with a member in a team hears of every member's calls, and so judges each operation alone and
 * alike: whether the calls agree, and whether it can do without a member that has left. */
#ifndef PACE_WORLD_H
#define PACE_WORLD_H

#include "broker/core.h"
#include "broker/post.h"

#define NO_MEMBER UINT32_MAX

/* A worker's call, until it has been answered. */
struct task {
    struct worker *worker; /* NULL from then on. */
    uint32_t link;
    uint64_t id, since_ms;
};

struct teammate {
    uint32_t rank, box, slot;
    struct worker *worker; /* If it is on this node. */
    uint64_t handle;       /* While that worker has the group open. */
    uint64_t calls;        /* For the whole team, so far. */
    bool left;             /* It makes no more. */
};

/* A result that comes in pieces. */
struct inbox {
    struct span data; /* Holds a reference, from the first piece on. */
    uint64_t received;
};

/* One member's part in an operation. */
struct part {
    bool called, told, contributed;
    struct call call; /* Owns its lists. */
    struct task task;
    struct span input; /* Holds a reference. */
    struct inbox inbox;
    uint32_t parcels; /* Still on their way. */
};

struct operation {
    uint64_t sequence;
    uint64_t exchange; /* The number of its sum, or NEVER if it has none. */
    uint32_t first;    /* The first member to have called. */
    bool settled;      /* Each member has called, or never will. */
    char *error;
    struct inbox inbox; /* The sum, or a result that all share. */
    struct part *parts; /* By member. */
    struct operation *prev, *next;
};

/* A send or a receive, or the offer of a send at the receiver's broker. */
struct half {
    uint32_t member;
    struct call call; /* A receive's peer becomes the sender once it is matched. */
    uint64_t ticket;
    bool matched;
    struct task task;
    struct inbox inbox; /* For a send, its data. */
    struct half *prev, *next;
};

/* A node with members. */
struct team_node {
    uint32_t box;
    bool greeted; /* Its OPEN has come. */
};

struct team {
    uint64_t id;
    struct teammate *members;
    uint32_t members_count;
    uint32_t *locals; /* The members on this node. */
    uint32_t locals_count;
    struct team_node *nodes;
    uint32_t nodes_count;
    char *failure;

    struct group *exchange;
    struct operation *operations; /* In order. No member is more than MAX_TASKS ahead. */
    uint64_t operations_made, exchanges_made;
    uint64_t tell_at_ms;
    struct half *sends, *offers, *receives;
    struct team *prev, *next;
};

struct world {
    struct message *guide; /* That has the roll. */
    const struct roll *roll;
    uint32_t own_box; /* Boxes are numbered as the roll's nodes. */
    bool *departed;   /* By rank: it has exited with status 0. */
    struct post post;
    struct team *teams;
    struct pool results;
    uint64_t tickets;
};

/* world.c */
uint32_t world_box_of(const struct world *world, uint32_t rank);
uint32_t world_rank_of(const struct broker *broker, const struct worker *worker);
struct error world_name(const struct world *world, uint32_t rank); /* As in "n0.1". */
struct team *world_team(const struct world *world, uint64_t id);   /* Or NULL. */

/* These do nothing if it has been answered. */
void task_finish(struct broker *broker, struct task *task, struct span result, uint32_t source);
void task_fail(struct broker *broker, struct task *task, const char *error);

/* team.c. NULL unless the ranks are a group with a member here. */
struct team *team_new(struct broker *broker, uint64_t id, const uint64_t *ranks, uint32_t count);
void team_free(struct broker *broker, struct team *team, const char *reason); /* For its tasks. */
void team_on_letter(struct broker *broker, struct team *team, uint32_t box,
                    const struct letter *letter, struct span data);
void team_leave(struct broker *broker, struct team *team, uint32_t member);
void team_advance(struct broker *broker, struct team *team); /* May free it. */

/* For every member, and for good. */
void team_fail(struct broker *broker, struct team *team, const char *reason);
void team_fail_on_disagreement(struct broker *broker, struct team *team, const char *what,
                               const struct member_call *one, const struct member_call *other);
struct error team_explain_absence(const struct broker *broker, const struct team *team,
                                  const struct call *call, uint32_t member);

/* To each node of the team, and to this one only if `own_too`. */
void team_tell(struct broker *broker, const struct team *team, struct letter letter, bool own_too);
uint32_t team_member_of(const struct team *team, uint32_t rank); /* Or NO_MEMBER. */

/* Copies a piece of a result of `size` bytes. Without memory, the team fails. */
void team_fill(struct broker *broker, struct team *team, struct inbox *inbox, uint64_t size,
               uint64_t offset, struct span piece);

/* collective.c: operations of the whole team. */
void collective_submit(struct broker *broker, struct team *team, uint32_t member,
                       const struct message *message, struct task task);
void collective_on_calls(struct broker *broker, struct team *team, uint32_t box,
                         const struct letter *letter);
void collective_on_data(struct broker *broker, struct team *team, const struct letter *letter,
                        struct span data);
void collective_on_confirmed(struct team *team, const struct letter *label);
void collective_tell_calls(struct broker *broker, struct team *team); /* Any held back. */
void collective_advance(struct broker *broker, struct team *team);
void collective_clear(struct broker *broker, struct team *team, const char *reason);

/* pairs.c: sends and receives. */
void pairs_submit(struct broker *broker, struct team *team, uint32_t member,
                  const struct message *message, struct task task);
void pairs_on_letter(struct broker *broker, struct team *team, const struct letter *letter,
                     struct span data);
void pairs_on_confirmed(struct broker *broker, struct team *team, const struct letter *label);
void pairs_advance(struct broker *broker, struct team *team);
void pairs_clear(struct broker *broker, struct team *team, const char *reason);

/* waits.c: who waits for whom. */
void waits_on_letter(struct broker *broker, uint32_t box, const struct letter *letter);
void waits_advance(struct broker *broker, struct worker *worker);

#endif
