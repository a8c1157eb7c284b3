#include "common/os/process.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

/* A process stuck in the kernel cannot be killed, and must not hold up its parent for good. */
enum { REAP_DEADLINE_MS = 5000 };

/* Starting a process or dialling a peer takes several descriptors at once. */
enum { FEW_DESCRIPTORS = 4, WATCH_MS = 500, REMIND_MS = 60000 };

static bool is_replaced(const char *variable, const struct strings *variables)
{
    EACH (item, variables, items)
        if (strncmp(variable, *item, strcspn(*item, "=") + 1) == 0)
            return true;
    return false;
}

static struct strings merge_environment(const struct strings *variables)
{
    struct strings merged = {0};
    for (char **item = environ; *item != NULL; item++)
        if (!is_replaced(*item, variables))
            strings_add(&merged, "%s", *item);
    strings_add_all(&merged, variables->items);
    return merged;
}

static bool pass_fd(int fd, int as)
{
    return fd == 0 || (fd == as ? fcntl(fd, F_SETFD, 0) : dup2(fd, as)) >= 0;
}

/* Other threads may have held locks at the fork, so only system calls are safe here. The blocked
 * signals stay blocked, and wait for the child's own signals_open(). */
__attribute__((noreturn)) static void exec_child(const struct spawn *spawn, pid_t parent,
                                                 char **arguments, char **environment)
{
    setpgid(0, 0);
    if (spawn->dies_with_parent && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
        _exit(EXIT_FAILED);
    if (pass_fd(spawn->out, STDOUT_FILENO) && pass_fd(spawn->err, STDERR_FILENO) &&
        pass_fd(spawn->parent, PARENT_FD))
        execve("/proc/self/exe", arguments, environment);
    _exit(EXIT_FAILED);
}

pid_t spawn_self(const struct spawn *spawn, struct error *error)
{
    struct strings arguments = {0};
    struct strings environment =
        merge_environment(spawn->variables == NULL ? &(struct strings){0} : spawn->variables);
    strings_add(&arguments, "paceline");
    strings_add_all(&arguments, spawn->arguments->items);
    pid_t parent = getpid();
    pid_t pid = fork();
    if (pid == 0)
        exec_child(spawn, parent, arguments.items, environment.items);
    if (pid < 0)
        error_set(error, "cannot start a process: %s; raise the limits on processes and memory",
                  strerror(errno));
    strings_clear(&arguments);
    strings_clear(&environment);
    return pid;
}

int spawn_with_socket(struct spawn spawn, int type, pid_t *pid)
{
    struct error error;
    int ends[2];
    if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends) != 0)
        return -1;
    spawn.parent = ends[1];
    *pid = spawn_self(&spawn, &error);
    close(ends[1]);
    if (*pid > 0)
        return ends[0];
    close(ends[0]);
    errno = EAGAIN;
    return -1;
}

void descriptors_raise_limit(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = max_u64(files.rlim_cur, min_u64(files.rlim_max, 65536));
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

/* The kernel always takes the lowest free descriptor, so the highest are the likeliest to be
 * free. */
bool descriptors_are_spare(unsigned count, struct error *error)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    for (int fd = (int)min_u64(files.rlim_cur, INT_MAX); count > 0 && fd-- > 0;)
        count -= fcntl(fd, F_GETFD) < 0;
    if (count > 0)
        return FAIL(error, "%s", strerror(EMFILE));
    /* The whole machine has a limit too. */
    int fd = eventfd(0, EFD_CLOEXEC);
    if (fd >= 0)
        close(fd);
    return fd >= 0 || errno != ENFILE || FAIL(error, "%s", strerror(ENFILE));
}

static void *watch_descriptors(void *who)
{
    for (uint64_t quiet_until_ms = 0;; poll(NULL, 0, WATCH_MS)) {
        struct error error;
        if (clock_now_ms() < quiet_until_ms || descriptors_are_spare(FEW_DESCRIPTORS, &error))
            continue;
        log_warning("%s is out of descriptors, so its connections and saves may fail: %s",
                    (const char *)who, error.text);
        quiet_until_ms = clock_now_ms() + REMIND_MS;
    }
    return NULL;
}

/* The process's signals must not land on this thread. */
void descriptors_watch(const char *who)
{
    pthread_t thread;
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, watch_descriptors, (void *)who) == 0)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int signals_open(void)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGTTOU, SIG_IGN);
    signal(SIGCHLD, SIG_DFL);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGCHLD);
    /* Under nohup, a closed terminal must not stop the job. */
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
        sigaddset(&signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
}

int signals_take(int fd)
{
    struct signalfd_siginfo info;
    return read(fd, &info, sizeof info) == sizeof info ? (int)info.ssi_signo : 0;
}

static pid_t parent_of(pid_t pid)
{
    char line[512] = {0};
    int fd = open(path_format("/proc/%d/stat", (int)pid).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t got = read(fd, line, sizeof line - 1);
    close(fd);
    /* The line is "pid (name) state parent ...", and the name may hold anything. */
    const char *name_end = got > 0 ? strrchr(line, ')') : NULL;
    return name_end == NULL || strlen(name_end) < 5 ? 0 : (pid_t)strtol(name_end + 4, NULL, 10);
}

bool is_descendant(pid_t pid)
{
    do
        pid = parent_of(pid);
    while (pid > 0 && pid != getpid());
    return pid > 0;
}

unsigned kill_children(bool (*spare)(pid_t pid, const void *context), const void *context)
{
    unsigned count = 0;
    DIR *processes = opendir("/proc");
    if (processes == NULL)
        return 0;
    for (struct dirent *entry; (entry = readdir(processes)) != NULL;) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        /* A child's pid cannot be reused until we reap it. */
        if (pid > 0 && parent_of(pid) == getpid() && (spare == NULL || !spare(pid, context))) {
            kill(pid, SIGKILL);
            count++;
        }
    }
    closedir(processes);
    return count;
}

void end_descendants(void)
{
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    for (uint64_t deadline = clock_now_ms() + REAP_DEADLINE_MS; clock_now_ms() < deadline;) {
        pid_t reaped = waitpid(-1, NULL, WNOHANG);
        if (reaped < 0)
            return;
        if (reaped == 0) {
            kill_children(NULL, NULL);
            sigtimedwait(&child, NULL, &(struct timespec){.tv_nsec = 50000000});
        }
    }
}

struct exit_text exit_describe(int status)
{
    struct exit_text out;
    if (WIFEXITED(status))
        snprintf(out.text, sizeof out.text, "exited with status %d", WEXITSTATUS(status));
    else
        snprintf(out.text, sizeof out.text, "%s signal %d (%s)",
                 exit_is_own_error(status) ? "crashed with" : "was killed by", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
    return out;
}

bool exit_is_own_error(int status)
{
    /* A shell script that starts the real program passes on a signal as 128 more than its number.
     */
    int number = WIFEXITED(status) ? WEXITSTATUS(status) - 128 : WTERMSIG(status);
    return status != 0 && number != SIGKILL && number != SIGTERM && number != SIGINT &&
           number != SIGHUP;
}
