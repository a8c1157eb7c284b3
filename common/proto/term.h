/* term.h: who coordinates a job that lives in a place, which is a bucket or a shared folder.
 *
 * The place holds the job's record, which is replaced only by compare-and-swap. A coordinator's
 * first write begins its term, and no write of an earlier term can follow that. */
#ifndef PACE_COMMON_PROTO_TERM_H
#define PACE_COMMON_PROTO_TERM_H

#include "common/proto/control.h"

enum {
    /* A coordinator writes the record at least this often, which shows that it is alive. */
    RENEW_MS = 3000,
    /* A record that has stayed the same for this long has no coordinator. */
    EXPIRY_MS = 10000,
    /* A term's id is its number, and then so many random bits. So ids rise, and no two
     * coordinators share one, even of different jobs. */
    TERM_RANDOM_BITS = 32,
};

static inline uint64_t term_number(uint64_t id)
{
    return id >> TERM_RANDOM_BITS;
}

/* What the record says of its writer. It is zeroed if there is no record. */
struct term {
    uint64_t id;
    uint64_t writes; /* In this term. */
    uint64_t job_id;
    char node[MAX_NODE_NAME + 1]; /* The node beside the coordinator. */
    char address[336];            /* Empty if that is not to be dialled. */
    uint32_t nodes_up;
    bool is_over;           /* The coordinator has said that it exits. */
    enum job_state outcome; /* Of the job, once the term is over. */
};

static inline bool terms_equal(const struct term *one, const struct term *other)
{
    return one->id == other->id && one->writes == other->writes;
}

enum write_verdict {
    WRITE_DONE,  /* It has happened, and only its answer was lost. */
    WRITE_AGAIN, /* It has not happened yet. */
    WRITE_LOST,  /* Another has written, so the writer is no coordinator. */
};

/* Judges a write of `sent` over `before` that was not confirmed, from what the place holds now. */
enum write_verdict term_judge_write(const struct term *before, const struct term *sent,
                                    const struct term *found);

/* How a node's broker stands with its coordinator. */
struct coord_contact {
    uint64_t term;          /* That of the coordinator that it follows. */
    bool has_heard;         /* That one has answered it. */
    uint64_t silent_ms;     /* Since the last answer. */
    uint64_t limit_ms;      /* A coordinator that is silent for this long counts as lost. */
    bool cannot_store;      /* The coordinator says that it cannot write the record. */
    uint32_t nodes, index;  /* How many nodes its plan has, and which of them it is. */
    uint32_t without_coord; /* How many of the peers that it hears have no coordinator. */
    bool peer_has_coord;    /* One of them hears that of this term. */
    uint64_t peers_term;    /* The highest term of those peers. */
    bool hears_coords_node; /* The node beside the coordinator is among them. */
    bool job_has_ended;     /* Its plan says so. */
};

#endif
