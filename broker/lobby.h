/* lobby.h: the socket that workers connect to, and the callers that have not yet said who they are.
 */
#ifndef PACE_LOBBY_H
#define PACE_LOBBY_H

#include "common/channel.h"

struct lobby {
    char name[40]; /* Of the socket. */
    int listener;
    struct channel **callers; /* A fixed number of places. When all are taken, the oldest goes. */
    uint32_t callers_count, next_place;
};

/* Call lobby_close() on failure too. */
bool lobby_open(struct lobby *lobby, uint32_t workers, struct error *error);
void lobby_close(struct lobby *lobby);

/* Returns NULL if nobody waits, or else the next place, which has the caller unless it was refused.
 */
struct channel **lobby_accept(struct lobby *lobby);

/* Once a caller has said hello, takes it out of its place and returns it, with its messages in
 * `messages`. */
struct channel *lobby_hear(struct channel **caller, struct message **messages);

/* Tells a caller why, and closes it. */
void lobby_turn_away(struct channel *caller, const char *reason);

#endif
