#include "common/net/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/os/clock.h"

bool address_parse(const char *text, struct address *address, struct error *error)
{
    const char *colon = strrchr(text, ':');
    if (colon == NULL || colon == text)
        return FAIL(error, "'%s' is not HOST:PORT, as in 127.0.0.1:7400", text);
    if (strstr(text, "://") != NULL)
        return FAIL(error, "'%s' is not HOST:PORT; leave out the part up to //", text);
    const char *host = text;
    size_t length = (size_t)(colon - text);
    if (length > 2 && text[0] == '[' && colon[-1] == ']') {
        host++;
        length -= 2;
    } else if (memchr(text, ':', length) != NULL) {
        return FAIL(error, "'%s' is not HOST:PORT; put IPv6 in brackets, as in [::1]:7400", text);
    }
    const char *digits = colon + 1;
    unsigned long port = strtoul(digits, NULL, 10);
    if (digits[0] == '\0' || digits[strspn(digits, "0123456789")] != '\0' || port > UINT16_MAX)
        return FAIL(error, "the port of '%s' must be a number up to 65535", text);
    if (length >= sizeof address->host)
        return FAIL(error, "the host name is over %zu characters", sizeof address->host - 1);
    *address = (struct address){.port = (uint16_t)port};
    memcpy(address->host, host, length);
    return true;
}

struct address_text address_format(const struct address *address)
{
    struct address_text out;
    bool bracket = address_is_ipv6(address);
    snprintf(out.text, sizeof out.text, "%s%s%s:%u", bracket ? "[" : "", address->host,
             bracket ? "]" : "", address->port);
    return out;
}

static struct addrinfo *look_up(const struct address *address, struct error *error)
{
    struct addrinfo hints = {.ai_socktype = SOCK_DGRAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    errno = 0;
    int status = getaddrinfo(address->host, port, &hints, &found);
    /* If getaddrinfo() cannot open /etc/hosts or a socket, it may call the name unknown. */
    bool has_errno = status == EAI_SYSTEM || errno == EMFILE || errno == ENFILE;
    if (status != 0)
        error_set(error, "cannot find the host '%s': %s; check its name", address->host,
                  has_errno ? strerror(errno) : gai_strerror(status));
    return status == 0 ? found : NULL;
}

static bool name_numerically(const struct sockaddr *raw, socklen_t length, struct address *address)
{
    return getnameinfo(raw, length, address->host, sizeof address->host, NULL, 0, NI_NUMERICHOST) ==
           0;
}

bool address_resolve_all(const struct address *address, struct addresses *found,
                         struct error *error)
{
    enum { RANKS = 4 };
    struct addrinfo *list = look_up(address, error);
    found->items_count = 0;
    if (list == NULL)
        return false;
    for (int rank = 0; rank < RANKS; rank++) {
        for (const struct addrinfo *at = list; at != NULL && found->items_count < MAX_ADDRESSES;
             at = at->ai_next) {
            struct address *numeric = &found->items[found->items_count];
            struct address local;
            numeric->port = address->port;
            found->items_count +=
                name_numerically(at->ai_addr, at->ai_addrlen, numeric) &&
                2 * !address_towards(numeric, &local, error) + (at->ai_family != AF_INET) == rank;
        }
    }
    freeaddrinfo(list);
    return found->items_count > 0 || FAIL(error, "the host's address is of an unknown kind");
}

bool address_resolve(const struct address *address, struct address *numeric, struct error *error)
{
    struct addresses found;
    if (!address_resolve_all(address, &found, error))
        return false;
    *numeric = found.items[0];
    return true;
}

static bool has_ipv6(void)
{
    int fd = socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        close(fd);
    return fd >= 0;
}

bool address_resolve_own(const struct address *address, bool meant_for_others,
                         struct address *numeric, struct error *error)
{
    if (!address_resolve(address, numeric, error))
        return false;
    if (meant_for_others && address_is_loopback(numeric) && !address_is_numeric(address) &&
        strcasestr(address->host, "localhost") == NULL &&
        strcasestr(address->host, "loopback") == NULL)
        snprintf(numeric->host, sizeof numeric->host, "%s", has_ipv6() ? "::" : "0.0.0.0");
    return true;
}

bool address_is_numeric(const struct address *address)
{
    struct in_addr ignored;
    return address_is_ipv6(address) || inet_aton(address->host, &ignored) != 0;
}

bool address_is_ipv6(const struct address *address)
{
    return strchr(address->host, ':') != NULL;
}

bool address_is_loopback(const struct address *address)
{
    return (strncmp(address->host, "127.", 4) == 0 && address_is_numeric(address)) ||
           strcmp(address->host, "::1") == 0;
}

bool address_is_wildcard(const struct address *address)
{
    return strcmp(address->host, "0.0.0.0") == 0 || strcmp(address->host, "::") == 0;
}

static bool name_own_end(int fd, struct address *local)
{
    struct sockaddr_storage raw;
    socklen_t length = sizeof raw;
    *local = (struct address){0};
    return getsockname(fd, (struct sockaddr *)&raw, &length) == 0 &&
           name_numerically((struct sockaddr *)&raw, length, local);
}

bool address_towards(const struct address *peer, struct address *local, struct error *error)
{
    struct addrinfo *found = look_up(peer, error);
    if (found == NULL)
        return false;
    int fd = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool ok =
        fd >= 0 && connect(fd, found->ai_addr, found->ai_addrlen) == 0 && name_own_end(fd, local);
    if (!ok)
        error_set(error, "no route to %s: %s; check the network", peer->host, strerror(errno));
    if (fd >= 0)
        close(fd);
    freeaddrinfo(found);
    return ok;
}

static bool is_for_others(const struct ifaddrs *interface, int family, unsigned flag,
                          struct address *address)
{
    return interface->ifa_addr != NULL && interface->ifa_addr->sa_family == family &&
           (interface->ifa_flags & (flag | IFF_LOOPBACK)) == flag &&
           name_numerically(interface->ifa_addr, sizeof(struct sockaddr_in6), address) &&
           strchr(address->host, '%') == NULL;
}

struct address address_of_machine(void)
{
    /* These are set aside for examples, so only a default route leads there. */
    static const struct address far[] = {{"203.0.113.1", 1}, {"2001:db8::1", 1}};
    static const int families[] = {AF_INET, AF_INET6};
    struct address own = {0};
    struct error ignored;
    struct ifaddrs *all = NULL;
    bool found = false;
    getifaddrs(&all);
    for (size_t i = 0; i < COUNT_OF(families) && !found; i++) {
        found = address_towards(&far[i], &own, &ignored) && strchr(own.host, '%') == NULL;
        for (const struct ifaddrs *at = all; at != NULL && !found; at = at->ifa_next)
            found = is_for_others(at, families[i], IFF_RUNNING, &own);
    }
    /* An interface that has just come up is marked as running only a moment later. */
    for (const struct ifaddrs *at = all; at != NULL && !found; at = at->ifa_next)
        found = is_for_others(at, AF_INET, IFF_UP, &own);
    freeifaddrs(all);
    return found ? own : (struct address){"127.0.0.1"};
}

bool address_interface(const struct address *local, char name[IF_NAMESIZE])
{
    struct ifaddrs *all;
    bool found = false;
    if (getifaddrs(&all) != 0)
        return false;
    for (const struct ifaddrs *at = all; at != NULL && !found; at = at->ifa_next) {
        struct address its;
        found = at->ifa_addr != NULL &&
                name_numerically(at->ifa_addr, sizeof(struct sockaddr_in6), &its) &&
                strcmp(its.host, local->host) == 0;
        if (found)
            snprintf(name, IF_NAMESIZE, "%s", at->ifa_name);
    }
    freeifaddrs(all);
    return found;
}

/* Returns 0, or the cause of the failure. */
static int connect_by(int fd, const struct addrinfo *peer, uint64_t deadline_ms)
{
    int cause = ETIMEDOUT;
    if (fd < 0 || (connect(fd, peer->ai_addr, peer->ai_addrlen) != 0 && errno != EINPROGRESS))
        return errno;
    if (poll(&(struct pollfd){fd, POLLOUT, 0}, 1, clock_timeout(deadline_ms)) > 0)
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    return cause;
}

int address_connect(const struct address *peer, uint64_t deadline_ms, struct address *local)
{
    struct error ignored;
    struct addrinfo *found = look_up(peer, &ignored);
    if (found == NULL) {
        errno = EADDRNOTAVAIL;
        return -1;
    }
    int fd = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int cause = connect_by(fd, found, deadline_ms);
    freeaddrinfo(found);
    if (cause == 0 && name_own_end(fd, local))
        return fd;
    if (fd >= 0)
        close(fd);
    errno = cause;
    return -1;
}

struct address address_seen_from(const struct address *advertised, const struct address *coord)
{
    struct address seen =
        address_is_loopback(advertised) && !address_is_loopback(coord) ? *coord : *advertised;
    seen.port = advertised->port;
    return seen;
}
