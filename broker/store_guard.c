#include "broker/store_guard.h"

#include <dirent.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "broker/master.h"
#include "common/folder.h"
#include "common/message.h"
#include "common/process.h"

/* A search of the worker's descriptors is costly, so one that has failed is repeated less often. */
enum { GUARD_MS = 50, LONGEST_GUARD_MS = 3200 };

static long variable(const char *name)
{
    const char *text = getenv(name);
    return text == NULL ? -1 : strtol(text, NULL, 10);
}

struct store_guard store_guard_new(void)
{
    bool needed = variable(ENV_ALL_LOCAL) == 1 && variable(ENV_RANK) == 0;
    long port = variable("MASTER_PORT");
    return (struct store_guard){needed && port > 0 ? (uint16_t)port : 0, .pause_ms = GUARD_MS};
}

/* 0 if that descriptor is not a socket. */
static ino_t socket_inode(pid_t pid, int fd)
{
    struct stat status;
    bool found = stat(path_format("/proc/%d/fd/%d", (int)pid, fd).text, &status) == 0;
    return found && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

static bool is_tcp_on(int fd, uint16_t port)
{
    struct sockaddr_in6 own = {0};
    int protocol = 0;
    getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
    return protocol == IPPROTO_TCP &&
           getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0 &&
           ntohs(own.sin6_port) == port;
}

enum caller { NO_CALLER, LOCAL_CALLER, STRANGER };

static enum caller caller_of(int fd)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } peer = {0};
    if (getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) != 0)
        return NO_CALLER;
    const struct in6_addr *v6 = &peer.v6.sin6_addr;
    bool local = peer.any.sa_family == AF_INET
                     ? ntohl(peer.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
                     : IN6_IS_ADDR_LOOPBACK(v6) ||
                           (IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr[12] == IN_LOOPBACKNET);
    return local ? LOCAL_CALLER : STRANGER;
}

/* What one process has on the port. */
struct store {
    int listener, number; /* Our copy of it or -1, and its own descriptor. */
    bool called_locally;
    int refusal; /* An errno, if its sockets are out of our reach. */
};

static struct store find_store(pid_t pid, uint16_t port, bool dismiss_strangers)
{
    struct store store = {-1};
    int process = (int)syscall(SYS_pidfd_open, pid, 0);
    DIR *fds = opendir(path_format("/proc/%d/fd", (int)pid).text);
    for (struct dirent *entry; fds != NULL && (entry = readdir(fds)) != NULL;) {
        int number = (int)strtol(entry->d_name, NULL, 10);
        if (socket_inode(pid, number) == 0)
            continue;
        int fd = (int)syscall(SYS_pidfd_getfd, process, number, 0);
        int listens = 0;
        if (fd < 0 && (errno == EPERM || errno == ENOSYS))
            store.refusal = errno;
        if (fd >= 0 && is_tcp_on(fd, port)) {
            store.called_locally |= caller_of(fd) == LOCAL_CALLER;
            if (dismiss_strangers && caller_of(fd) == STRANGER)
                shutdown(fd, SHUT_RDWR);
            getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        }
        if (listens && store.listener < 0)
            store = (struct store){fd, number, store.called_locally};
        else
            close_socket(&fd);
    }
    if (fds != NULL)
        closedir(fds);
    close_socket(&process);
    return store;
}

/* Rank 0 calls its own store at once. If not over loopback, then the script has chosen another
 * address, which the other ranks need too. */
static bool tie_store_of(struct store_guard *guard, pid_t pid)
{
    struct store store = find_store(pid, guard->port, false);
    struct stat status;
    bool ours = store.listener >= 0 && store.called_locally && fstat(store.listener, &status) == 0;
    bool tied =
        ours && setsockopt(store.listener, SOL_SOCKET, SO_BINDTODEVICE, "lo", sizeof "lo") == 0;
    if (ours ? !tied : store.refusal != 0)
        guard->refusal = ours ? errno : store.refusal;
    close_socket(&store.listener);
    if (!tied)
        return false;
    *guard = (struct store_guard){guard->port, pid, store.number, status.st_ino};
    store = find_store(pid, guard->port, true);
    close_socket(&store.listener);
    return true;
}

static bool tie_store(struct store_guard *guard)
{
    bool tied = false;
    DIR *processes = opendir("/proc");
    if (processes == NULL)
        return false;
    for (struct dirent *entry; !tied && (entry = readdir(processes)) != NULL;) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        tied = pid > 0 && is_descendant(pid) && tie_store_of(guard, pid);
    }
    closedir(processes);
    return tied;
}

int store_guard_look(struct store_guard *guard)
{
    if (guard->port == 0)
        return -1;
    bool closed = (guard->inode != 0 && socket_inode(guard->pid, guard->fd) == guard->inode) ||
                  !master_is_open(guard->port) || tie_store(guard);
    guard->pause_ms =
        closed ? GUARD_MS : (int)min_u64(2 * (uint64_t)guard->pause_ms, LONGEST_GUARD_MS);
    return guard->pause_ms;
}
