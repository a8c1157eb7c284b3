/* web.h: the coordinator's read-only HTTP server.
 *
 * It has its own thread and its own reader of the database. The coordinator only ever leaves it a
 * status, and so never waits for a client. */
#ifndef PACE_COORD_DASHBOARD_WEB_H
#define PACE_COORD_DASHBOARD_WEB_H

#include "common/net/address.h"
#include "common/proto/message.h"

struct web;

/* Starts the server, and prints where it listens. Borrows `dir`, and `names`, which is --http-names
 * or NULL. Returns NULL on failure. */
struct web *web_open(const struct address *address, const char *names, const char *dir,
                     struct error *error);
struct address web_address(const struct web *web); /* As asked for, but with the real port. */
void web_close(struct web *web);                   /* Accepts NULL. */

/* Takes a STATUS message that nobody else refers to. */
void web_show(struct web *web, struct message *status);

#endif
