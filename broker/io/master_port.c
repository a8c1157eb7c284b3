#include "broker/io/master_port.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Sockets with SO_REUSEADDR can share a port until one of them listens. -1 on failure. */
static int bind_to(const char *host, uint16_t port)
{
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                                   .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    if (getaddrinfo(host, service, &hints, &found) != 0)
        return -1;
    int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && found->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    bool ok = fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
              bind(fd, found->ai_addr, found->ai_addrlen) == 0;
    int cause = errno;
    freeaddrinfo(found);
    if (!ok && fd >= 0)
        close(fd);
    errno = cause;
    return ok ? fd : -1;
}

static int bind_everywhere(uint16_t port)
{
    int fd = bind_to("::", port);
    return fd >= 0 || errno == EADDRINUSE ? fd : bind_to("0.0.0.0", port);
}

bool master_open(struct master *master, uint16_t port, struct error *error)
{
    /* The port is at the same place in both families. */
    struct sockaddr_in6 bound = {0};
    *master = (struct master){port, -1, -1};
    if (port != 0)
        return true;
    master->reservation = bind_everywhere(0);
    if (master->reservation < 0 || getsockname(master->reservation, (struct sockaddr *)&bound,
                                               &(socklen_t){sizeof bound}) != 0)
        return FAIL(error, "cannot find a free port for MASTER_PORT: %s; give --master-port",
                    strerror(errno));
    master->port = ntohs(bound.sin6_port);
    return true;
}

void close_socket(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

void master_close(struct master *master)
{
    close_socket(&master->reservation);
    close_socket(&master->stand_in);
}

static bool has_caller(struct master *master, const char *host)
{
    if (master->stand_in < 0)
        master->stand_in = bind_to(host, master->port);
    if (master->stand_in >= 0 && listen(master->stand_in, 1) == 0 &&
        poll(&(struct pollfd){master->stand_in, POLLIN, 0}, 1, 0) <= 0)
        return false;
    bool called = master->stand_in >= 0;
    close_socket(&master->stand_in);
    return called;
}

static bool has_listener(uint16_t port)
{
    int fd = bind_everywhere(port);
    bool used = fd < 0 && errno == EADDRINUSE;
    close_socket(&fd);
    return used;
}

bool master_is_used(struct master *master, bool gone, const char *host)
{
    if (gone)
        return has_caller(master, host);
    close_socket(&master->stand_in);
    return has_listener(master->port);
}

/* Nothing binds this address by name, so only a listener on every address conflicts with it. */
bool master_is_open(uint16_t port)
{
    int fd = bind_to("127.255.255.254", port);
    bool used = fd < 0 && errno == EADDRINUSE;
    close_socket(&fd);
    return used;
}
