/* address.h: parses and resolves HOST:PORT, as users type it. IPv6 literals go in brackets. */
#ifndef PACE_COMMON_NET_ADDRESS_H
#define PACE_COMMON_NET_ADDRESS_H

#include <net/if.h>

#include "common/util/error.h"

/* A node takes the first free port of its range. */
enum { COORD_PORT = 7400, FIRST_NODE_PORT = 7401, LAST_NODE_PORT = 7432 };

struct address {
    char host[256];
    uint16_t port; /* 0 asks a listener to find a free one. */
};

struct address_text {
    char text[336];
};

bool address_parse(const char *text, struct address *address, struct error *error);
struct address_text address_format(const struct address *address);

/* Resolves a name, which may block. libzmq would do so on its I/O thread, and stall every
 * connection. */
bool address_resolve(const struct address *address, struct address *numeric, struct error *error);

enum { MAX_ADDRESSES = 8 };

struct addresses {
    struct address items[MAX_ADDRESSES];
    uint32_t items_count;
};

/* Addresses to which there is a route come first, and IPv4 before IPv6. */
bool address_resolve_all(const struct address *address, struct addresses *found,
                         struct error *error);

/* The same for an address to listen on. Many systems give their own name a loopback address, so if
 * the listener is `meant_for_others`, such a name stands for all addresses. */
bool address_resolve_own(const struct address *address, bool meant_for_others,
                         struct address *numeric, struct error *error);

bool address_is_numeric(const struct address *address);

/* These take numeric addresses. */
bool address_is_ipv6(const struct address *address);
bool address_is_loopback(const struct address *address);
bool address_is_wildcard(const struct address *address);

/* The address that this machine would use to reach `peer`. Nothing is sent. */
bool address_towards(const struct address *peer, struct address *local, struct error *error);

/* The address at which other machines most likely reach this one: that of its default route, or
 * else of its first interface that is up. Loopback if it has no other. */
struct address address_of_machine(void);

/* The name of the interface that has this address. False if none has. */
bool address_interface(const struct address *local, char name[IF_NAMESIZE]);

/* A non-blocking TCP connection, and our end of it. -1 with errno set. */
int address_connect(const struct address *peer, uint64_t deadline_ms, struct address *local);

/* A node that advertises loopback is on the coordinator's machine, and is reached where that is. */
struct address address_seen_from(const struct address *advertised, const struct address *coord);

#endif
