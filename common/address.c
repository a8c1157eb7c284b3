#include "common/address.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool address_parse(const char *text, struct address *address, struct error *error)
{
    const char *colon = strrchr(text, ':');
    if (colon == NULL || colon == text)
        return FAIL(error, "'%s' is not HOST:PORT, as in 127.0.0.1:7400", text);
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
    int status = getaddrinfo(address->host, port, &hints, &found);
    if (status != 0)
        error_set(error, "cannot find the host '%s': %s; check its name", address->host,
                  gai_strerror(status));
    return status == 0 ? found : NULL;
}

static bool name_numerically(const struct sockaddr *raw, socklen_t length, struct address *address)
{
    return getnameinfo(raw, length, address->host, sizeof address->host, NULL, 0, NI_NUMERICHOST) ==
           0;
}

bool address_resolve(const struct address *address, struct address *numeric, struct error *error)
{
    struct addrinfo *found = look_up(address, error);
    if (found == NULL)
        return false;
    /* Listeners and callers must choose alike where a name has both kinds of address. */
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *at = found; at != NULL; at = at->ai_next)
        if (at->ai_family == AF_INET && chosen->ai_family != AF_INET)
            chosen = at;
    numeric->port = address->port;
    bool ok = name_numerically(chosen->ai_addr, chosen->ai_addrlen, numeric);
    freeaddrinfo(found);
    return ok || FAIL(error, "the host's address is of an unknown kind");
}

bool address_is_ipv6(const struct address *address)
{
    return strchr(address->host, ':') != NULL;
}

bool address_is_loopback(const struct address *address)
{
    return strncmp(address->host, "127.", 4) == 0 || strcmp(address->host, "::1") == 0;
}

bool address_is_wildcard(const struct address *address)
{
    return strcmp(address->host, "0.0.0.0") == 0 || strcmp(address->host, "::") == 0;
}

bool address_towards(const struct address *peer, struct address *local, struct error *error)
{
    struct addrinfo *found = look_up(peer, error);
    if (found == NULL)
        return false;
    struct sockaddr_storage raw;
    socklen_t length = sizeof raw;
    int fd = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    *local = (struct address){0};
    bool ok = fd >= 0 && connect(fd, found->ai_addr, found->ai_addrlen) == 0 &&
              getsockname(fd, (struct sockaddr *)&raw, &length) == 0 &&
              name_numerically((struct sockaddr *)&raw, length, local);
    if (!ok)
        error_set(error, "no route to %s: %s; check the network", peer->host, strerror(errno));
    if (fd >= 0)
        close(fd);
    freeaddrinfo(found);
    return ok;
}
