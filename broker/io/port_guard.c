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
#include "common/os/process.h"
#include "common/proto/message.h"
#include "common/util/path.h"

/* A search of the worker's descriptors is costly, so one that has failed is repeated less often. */
enum { GUARD_MS = 50, LONGEST_GUARD_MS = 3200 };

enum { MAX_REMOTES = 1024 };

static long env_number(const char *name)
{
    const char *text = getenv(name);
    return text == NULL ? -1 : strtol(text, NULL, 10);
}

struct port_guard port_guard_new(void)
{
    bool needed = env_number(ENV_ALL_LOCAL) == 1 && env_number(ENV_RANK) == 0;
    long port = env_number("MASTER_PORT");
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

/* The sockets on a port. The kernel's tables list even those that we may not touch. */
struct port_use {
    ino_t listener;
    bool called_locally;
    ino_t remotes[MAX_REMOTES]; /* Connections from other machines. */
    uint32_t remotes_count;
};

/* The tables give an address as one or four hexadecimal words. IPv4 is mapped to IPv6. */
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
        else if (use->remotes_count < MAX_REMOTES)
            use->remotes[use->remotes_count++] = strtoull(inode, NULL, 10);
    }
    fclose(table);
}

static struct port_use read_port_use(uint16_t port)
{
    struct port_use use = {0};
    read_table("/proc/net/tcp", port, &use);
    read_table("/proc/net/tcp6", port, &use);
    return use;
}

/* Returns the process's descriptor of that socket, or -1. */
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

/* Duplicates another process's descriptor into this one. Returns -1 on failure. */
static int duplicate_descriptor(pid_t pid, int number)
{
    int process = (int)syscall(SYS_pidfd_open, pid, 0);
    int fd = process < 0 ? -1 : (int)syscall(SYS_pidfd_getfd, process, number, 0);
    int cause = errno;
    close_socket(&process);
    errno = cause;
    return fd;
}

static void close_remote_connections(pid_t pid, uint16_t port)
{
    struct port_use use = read_port_use(port);
    EACH (inode, &use, remotes) {
        int fd = duplicate_descriptor(pid, find_descriptor(pid, *inode));
        shutdown(fd, SHUT_RDWR);
        close_socket(&fd);
    }
}

static bool confine_store_of(struct port_guard *guard, pid_t pid, ino_t listener)
{
    int number = find_descriptor(pid, listener);
    if (number < 0)
        return false;
    int fd = duplicate_descriptor(pid, number);
    bool confined = fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", sizeof "lo") == 0;
    /* Any other error means that the process has just closed the socket, or has ended. */
    if (!confined && (errno == EPERM || errno == ENOSYS))
        guard->refusal = errno;
    close_socket(&fd);
    if (!confined)
        return false;
    *guard = (struct port_guard){guard->port, pid, number, listener};
    close_remote_connections(pid, guard->port);
    return true;
}

/* Rank 0 connects to its own store at once. If it does not use loopback, the script has chosen
 * another address, which the other ranks need too, so the store is left open. */
static bool confine_store(struct port_guard *guard)
{
    bool confined = false;
    struct port_use use = read_port_use(guard->port);
    /* A child may have outlived the descriptor that we know of. */
    if (use.listener == guard->inode)
        return true;
    DIR *processes = use.called_locally ? opendir("/proc") : NULL;
    if (processes == NULL)
        return false;
    for (struct dirent *entry; !confined && (entry = readdir(processes)) != NULL;) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        confined = pid > 0 && is_descendant(pid) && confine_store_of(guard, pid, use.listener);
    }
    closedir(processes);
    return confined;
}

int port_guard_look(struct port_guard *guard)
{
    if (guard->port == 0)
        return -1;
    bool closed = (guard->inode != 0 && socket_inode(guard->pid, guard->fd) == guard->inode) ||
                  !master_is_open(guard->port) || confine_store(guard);
    guard->pause_ms =
        closed ? GUARD_MS : (int)min_u64(2 * (uint64_t)guard->pause_ms, LONGEST_GUARD_MS);
    return guard->pause_ms;
}
