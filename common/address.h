/* address.h: HOST:PORT, as users type it. IPv6 literals go in brackets. */
#ifndef PACE_ADDRESS_H
#define PACE_ADDRESS_H

#include "common/error.h"

struct address {
    char host[256];
    uint16_t port; /* 0 asks a listener to find a free one. */
};

struct address_text {
    char text[272];
};

bool address_parse(const char *text, struct address *address, struct error *error);
struct address_text address_format(const struct address *address);

/* Turns a name into numbers, which may block. libzmq would do so on its I/O thread, and stall
 * every connection. */
bool address_resolve(const struct address *address, struct address *numeric, struct error *error);

/* These take numeric addresses. */
bool address_is_ipv6(const struct address *address);
bool address_is_loopback(const struct address *address);
bool address_is_wildcard(const struct address *address);

/* The address that this machine would use to reach `peer`. Nothing is sent. */
bool address_towards(const struct address *peer, struct address *local, struct error *error);

#endif
