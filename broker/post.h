/* post.h: letters between brokers, for groups and async mode. Each arrives once, and in order.
 * Pure.
 *
 * A letter is kept until its receiver has said that it has `taken` it, and is sent again when the
 * link finds a loss. A parcel is cut into letters only as the link has room, so that later letters
 * overtake it. Those to this broker itself go the same way, without the network. */
#ifndef PACE_POST_H
#define PACE_POST_H

#include "broker/links.h"

struct posted;

struct mailbox {
    uint64_t peer;
    struct posted *parcels;
    struct posted *letters, *unsent; /* The second is within the first. */
    uint32_t letters_count;
    uint64_t bytes; /* In those letters. */
    uint64_t numbered, taken;
    uint64_t receipt_at_ms;
    bool lost;             /* Its letters are to be sent again, */
    uint64_t repeat_at_ms; /* but not before this. */
};

/* These may post and recall. */
struct addressee {
    void *context;
    void (*take)(void *context, uint32_t box, const struct letter *letter, struct span data);
    void (*confirm)(void *context, const struct letter *label); /* Our parcel has arrived. */
};

struct post {
    struct links *links;
    uint64_t world;
    struct addressee addressee;
    struct mailbox *boxes;
    uint32_t boxes_count;
};

/* Boxes are numbered from 0. */
void post_add_box(struct post *post, uint64_t peer);
void post_clear(struct post *post);

/* The letter is copied. */
void post_send(struct post *post, uint32_t box, struct letter letter);

/* Each piece has the label, with its own offset added. `data` is referenced. */
void post_ship(struct post *post, uint32_t box, struct letter label, struct span data);

/* Drops what is left of a team's parcels. */
void post_recall(struct post *post, uint64_t team);

/* Takes a LETTER of this world. */
void post_receive(struct post *post, const struct message *message, uint64_t now_ms);

void post_rewind(struct post *post, uint64_t peer);

/* Sends, and hands over a bounded amount of our own letters. Returns when to call it again. */
uint64_t post_advance(struct post *post, uint64_t now_ms);

#endif
