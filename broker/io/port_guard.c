#include "broker/io/port_guard.h"

#include <dirent.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "broker/io/master_port.h"
#include "common/os/folder.h"
#include "common/os/process.h"
#include "common/proto/message.h"

/* A search of the worker's descriptors is costly, so one that has failed is repeated less often. */
enum { GUARD_MS = 50, LONGEST_GUARD_MS = 3200 };

enum { MOST_STRANGERS = 1024 };

static long variable(const char *name)
{
    const char *text = getenv(name);
    return text == NULL ? -1 : strtol(text, NULL, 10);
}

struct port_guard port_guard_new(void)
{
    bool needed = variable(ENV_ALL_LOCAL) == 1 && variable(ENV_RANK) == 0;
    long port = variable("MASTER_PORT");
    return (struct port_guard){needed && port > 0 ? (uint16_t)port : 0, .pause_ms = GUARD_MS};
}

/* 0 if that descriptor is not a socket. */
static ino_t socket_inode(pid_t pid, int fd)
{
    struct stat status;
    bool found = stat(path_format("/proc/%d/fd/%d", (int)pid, fd).text, &status) == 0;
    return found && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

static bool is_loopback(const struct in6_addr *address)
{
    return IN6_IS_ADDR_LOOPBACK(address) ||
           (IN6_IS_ADDR_V4MAPPED(address) && address->s6_addr[12] == IN_LOOPBACKNET);
}

/* Who is on a port. The kernel's tables tell that also of sockets that we may not touch. */
struct port_use {
    ino_t listener;
    bool called_locally;
    ino_t strangers[MOST_STRANGERS]; /* Connections from other machines. */
    uint32_t strangers_count;
};

/* An address is there as one or four words, in hexadecimal. IPv4 is mapped to IPv6. */
static struct in6_addr parse_address(const char *hex)
{
    struct in6_addr address = {.s6_addr32[2] = htonl(0xffff)};
    size_t words = strlen(hex) / 8;
    for (size_t i = 0; i < words; i++) {
        char word[9] = "";
        memcpy(word, hex + 8 * i, 8);
        address.s6_addr32[4 - words + i] = (uint32_t)strtoul(word, NULL, 16);
    }
    return address;
}

static void read_table(const char *path, uint16_t port, struct port_use *use)
{
    char line[256], own_port[5], peer[33], state[3], inode[21];
    FILE *table = fopen(path, "re");
    if (table == NULL)
        return;
    while (fgets(line, sizeof line, table) != NULL) {
        if (sscanf(line, "%*s %*[0-9A-F]:%4s %32[0-9A-F]:%*s %2s %*s %*s %*s %*s %*s %20s",
                   own_port, peer, state, inode) != 4 ||
            strtoul(own_port, NULL, 16) != port)
            continue;
        struct in6_addr address = parse_address(peer);
        if (strtoul(state, NULL, 16) == TCP_LISTEN)
            use->listener = strtoull(inode, NULL, 10);
        else if (is_loopback(&address))
            use->called_locally |= strtoul(state, NULL, 16) == TCP_ESTABLISHED;
        else if (use->strangers_count < MOST_STRANGERS)
            use->strangers[use->strangers_count++] = strtoull(inode, NULL, 10);
    }
    fclose(table);
}

static struct port_use look_at(uint16_t port)
{
    struct port_use use = {0};
    read_table("/proc/net/tcp", port, &use);
    read_table("/proc/net/tcp6", port, &use);
    return use;
}

/* The descriptor that the process has of that socket, or -1. */
static int find_descriptor(pid_t pid, ino_t inode)
{
    int found = -1;
    DIR *fds = inode == 0 ? NULL : opendir(path_format("/proc/%d/fd", (int)pid).text);
    if (fds == NULL)
        return -1;
    for (struct dirent *entry; found < 0 && (entry = readdir(fds)) != NULL;) {
        int number = (int)strtol(entry->d_name, NULL, 10);
        if (socket_inode(pid, number) == inode)
            found = number;
    }
    closedir(fds);
    return found;
}

/* Our own descriptor of it, or -1. */
static int take_hold(pid_t pid, int number)
{
    int process = (int)syscall(SYS_pidfd_open, pid, 0);
    int fd = process < 0 ? -1 : (int)syscall(SYS_pidfd_getfd, process, number, 0);
    int cause = errno;
    close_socket(&process);
    errno = cause;
    return fd;
}

static void dismiss_strangers(pid_t pid, uint16_t port)
{
    struct port_use use = look_at(port);
    EACH (inode, &use, strangers) {
        int fd = take_hold(pid, find_descriptor(pid, *inode));
        shutdown(fd, SHUT_RDWR);
        close_socket(&fd);
    }
}

static bool tie_store_of(struct port_guard *guard, pid_t pid, ino_t listener)
{
    int number = find_descriptor(pid, listener);
    if (number < 0)
        return false;
    int fd = take_hold(pid, number);
    bool tied = fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", sizeof "lo") == 0;
    /* Otherwise the process has just closed it, or has ended. */
    if (!tied && (errno == EPERM || errno == ENOSYS))
        guard->refusal = errno;
    close_socket(&fd);
    if (!tied)
        return false;
    *guard = (struct port_guard){guard->port, pid, number, listener};
    dismiss_strangers(pid, guard->port);
    return true;
}

/* Rank 0 calls its own store at once. If not over loopback, then the script has chosen another
 * address, which the other ranks need too. */
static bool tie_store(struct port_guard *guard)
{
    bool tied = false;
    struct port_use use = look_at(guard->port);
    /* A child may have outlived the descriptor that we know of. */
    if (use.listener == guard->inode)
        return true;
    DIR *processes = use.called_locally ? opendir("/proc") : NULL;
    if (processes == NULL)
        return false;
    for (struct dirent *entry; !tied && (entry = readdir(processes)) != NULL;) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        tied = pid > 0 && is_descendant(pid) && tie_store_of(guard, pid, use.listener);
    }
    closedir(processes);
    return tied;
}

int port_guard_look(struct port_guard *guard)
{
    if (guard->port == 0)
        return -1;
    bool closed = (guard->inode != 0 && socket_inode(guard->pid, guard->fd) == guard->inode) ||
                  !master_is_open(guard->port) || tie_store(guard);
    guard->pause_ms =
        closed ? GUARD_MS : (int)min_u64(2 * (uint64_t)guard->pause_ms, LONGEST_GUARD_MS);
    return guard->pause_ms;
}
