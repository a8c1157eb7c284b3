/* election.h: when a `paceline join` reads the place, whom its node follows, and when it becomes a
 * candidate for the next term. It is a state machine, and apart from the coordinator's own.
 *
 * Nothing here is needed for safety: of several candidates, the place lets one win. These rules
 * only make a takeover quick, and keep a node that is cut off from causing one after another. */
#ifndef PACE_COORD_ELECTION_ELECTION_H
#define PACE_COORD_ELECTION_ELECTION_H

#include "common/proto/term.h"

/* What a new coordinator is started with. */
struct candidacy {
    uint64_t term;
    struct term after;  /* It wins only if the place still holds this. */
    bool node_is_lost;  /* The node beside the last coordinator has fallen silent with it. */
    uint64_t silent_ms; /* For how long no node of the job has taken over, if that is known. */
};

enum election_event_kind {
    ELECTION_TIME,
    ELECTION_CONTACT, /* From the node, at least every HEARTBEAT_MS once it has met the job. */
    ELECTION_READ,    /* The place holds `found`, which was written `age_ms` ago. */
    ELECTION_READ_FAILED,
    ELECTION_WON,          /* The coordinator here has begun its term. */
    ELECTION_COORD_EXITED, /* With `has_failed` if that was by an error of its own. */
    ELECTION_RETIRE,       /* The node has left, so there is no further candidacy. */
};

struct election_event {
    enum election_event_kind kind;
    uint64_t now_ms;
    struct coord_contact contact;
    struct term found;
    uint64_t age_ms;
    bool is_unlike; /* The record's coordinator has other options for the job than this machine. */
    bool has_failed;
};

struct election_actions {
    bool read;        /* One at a time, until its event has come. */
    bool follow;      /* Tell the node `term` and `is_alive`. */
    bool end_coord;   /* The one here has been deposed. */
    bool job_is_over; /* It has ended without this node, with the outcome in `term`. */
    bool start_coord; /* With `candidacy`. */
    struct candidacy candidacy;
    uint64_t wake_at_ms;
};

/* Zeroed at first, but for `random`. */
struct election {
    uint64_t random;
    uint64_t now_ms;
    struct term term; /* As last read. */
    bool is_alive;    /* It has been seen to write. */
    bool has_read, is_reading, is_retired;
    uint64_t highest_term;   /* Of all that are known here. */
    uint64_t read_at_ms;     /* When the last read began. */
    uint64_t next_read_ms;   /* The earliest time for another. */
    uint64_t expires_at_ms;  /* Unless the record changes. NEVER after a read has failed. */
    uint64_t written_ms_ago; /* At the last read. */
    uint64_t term_seen_ms;   /* When this term was first read. */

    struct coord_contact contact;
    uint64_t contact_at_ms;       /* 0 before the first. */
    uint64_t doubt_since_ms;      /* Since when the node has lacked a coordinator, or 0. */
    bool read_in_doubt;           /* The place has been read since then. */
    bool wrote_in_doubt;          /* And the coordinator has written after that. */
    uint64_t outnumbers_since_ms; /* Since when the nodes without one have been more, or 0. */

    uint64_t own_term; /* Of the last coordinator that was started here. */
    bool has_coord;    /* That one is running. */
    bool has_won;
    uint32_t failures;
    uint32_t vain_tries; /* Candidacies that have not won, since the record last changed. */
    uint64_t abstain_until_ms;
};

struct election_actions election_step(struct election *election,
                                      const struct election_event *event);

#endif
