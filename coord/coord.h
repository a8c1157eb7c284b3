/* coord.h: the coordinator's decisions, as a state machine: events in, actions out.
 *
 * It has no socket, clock, thread or file. It announces a decision only after COORD_STORED has
 * confirmed the record that holds it, so no crash can take one back. context.h has its state. */
#ifndef PACE_COORD_COORD_H
#define PACE_COORD_COORD_H

#include "common/proto/outbox.h"
#include "coord/options.h"

struct coord_config {
    struct job_options job;
    const struct record *record; /* As last stored. Only its job id is set for a new job. */
    const struct message *maps;  /* The stored maps, oldest first. */
    bool new_cluster;            /* The record's members are known to be dead. */
    uint32_t pid;
    const char *shared_dir; /* The absolute path of the --checkpoint-dir, or NULL. Borrowed. */
    uint64_t random;
    const struct history *history; /* The stored time series, or NULL. */
    /* The rest is for a job that lives in a place. */
    uint64_t term;
    const char *node;      /* The node beside this coordinator. */
    bool was_handed_over;  /* The last coordinator has resigned. */
    const char *lost_node; /* One that has fallen silent with the last coordinator, or NULL. */
    uint64_t silent_ms;    /* For how long the record's members are known to have been silent. */
};

enum coord_event_kind {
    COORD_TIME,
    COORD_MESSAGE,
    COORD_STORED, /* The last record that was sent to the database is durable. */
    COORD_STOP,
    COORD_RESIGN,           /* The node beside it has left, so another is to take over. */
    COORD_HANGUP,           /* The connection of `from` has closed. */
    COORD_DATABASE_PROBLEM, /* It cannot be written, as `text` says, or can be again if that is
                               NULL. */
    COORD_REFUSED,          /* A caller was turned away, as `text` says. */
};

struct coord_event {
    enum coord_event_kind kind;
    uint64_t now_ms;
    struct message *message; /* Borrowed. The coordinator may take a reference. */
    uint64_t from;           /* Whom to answer. */
    const char *text;
};

struct coord;

/* Every action goes to `outbox`. */
struct coord *coord_new(const struct coord_config *config, struct outbox *outbox, uint64_t now_ms);
void coord_free(struct coord *coord);

/* The status points into `arena` and the coordinator, until the next event. */
struct status coord_status(struct coord *coord, struct arena *arena);

/* The id changes if the coordinator takes up a job that its database did not know. */
uint64_t coord_job_id(const struct coord *coord);

/* The job is over, and a node that came now would have nothing to do. */
bool coord_has_dismissed_all(const struct coord *coord);

/* How the job has ended, once the coordinator exits. JOB_WAITING if it has only resigned. */
enum job_state coord_outcome(const struct coord *coord);

/* For how long messages are only taken in, before all that follows from them is worked out. */
uint64_t coord_pause_ms(const struct coord *coord);

/* Returns the time by which the coordinator wants the next event. */
uint64_t coord_step(struct coord *coord, const struct coord_event *event);

#endif
