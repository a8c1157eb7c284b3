#include "broker/io/subreaper.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "broker/io/log_forwarder.h"
#include "broker/io/port_guard.h"
#include "common/os/folder.h"
#include "common/os/process.h"

/* Undoes what Paceline's daemons set for themselves. */
__attribute__((noreturn)) static void become_worker(char **program, const int outputs[2],
                                                    int failure_fd, pid_t subreaper)
{
    sigset_t none;
    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setpgid(0, 0);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == subreaper &&
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >= 0 &&
        dup2(outputs[0], STDOUT_FILENO) >= 0 && dup2(outputs[1], STDERR_FILENO) >= 0)
        execvp(program[0], program);
    write_all(failure_fd, &errno, sizeof errno);
    _exit(127);
}

/* Sets `news->pid`, and `news->exec_error` if the program cannot be started. */
static void start_worker(char **program, const int outputs[2], struct subreaper_status *news)
{
    int failure[2];
    pid_t subreaper = getpid();
    if (outputs[0] < 0 || outputs[1] < 0 || pipe2(failure, O_CLOEXEC) != 0) {
        news->exec_error = errno;
        return;
    }
    news->pid = fork();
    if (news->pid == 0)
        become_worker(program, outputs, failure[1], subreaper);
    int fork_error = news->pid < 0 ? errno : 0;
    close(failure[1]);
    if (read(failure[0], &news->exec_error, sizeof news->exec_error) != sizeof news->exec_error)
        news->exec_error = fork_error;
    close(failure[0]);
}

/* Reaps the children that have ended. Returns true once the worker has. */
static bool reap(struct subreaper_status *news)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == news->pid) {
            news->status = status;
            return true;
        }
    }
    return false;
}

/* Returns when the worker has ended or must end, or the broker has ended. */
static void watch(int signals, struct subreaper_status *news)
{
    struct pollfd items[] = {{signals, POLLIN, 0}, {PARENT_FD, POLLIN, 0}};
    struct port_guard guard = port_guard_new();
    while (!reap(news)) {
        int pause_ms = port_guard_look(&guard);
        news->store_error = guard.refusal;
        if (news->store_error != 0)
            return;
        poll(items, COUNT_OF(items), pause_ms);
        while (signals_take(signals) != 0)
            continue;
        uint8_t number;
        if (items[1].revents == 0)
            continue;
        if (read(PARENT_FD, &number, 1) != 1)
            return;
        if (kill(-news->pid, number) != 0)
            kill(news->pid, number);
    }
}

int subreaper_main(const char *name, const char *log_path, char **program)
{
    struct subreaper_status news = {0};
    int outputs[2];
    int signals = signals_open();
    fcntl(PARENT_FD, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    struct log_forwarder *log_forwarder = log_forwarder_new(name, log_path, outputs);
    start_worker(program, outputs, &news);
    close(outputs[0]);
    close(outputs[1]);
    log_forwarder_start(log_forwarder);
    if (news.exec_error == 0) {
        send(PARENT_FD, &news, sizeof news, MSG_NOSIGNAL);
        watch(signals, &news);
    }
    end_descendants();
    /* The worker's own error is shown before anyone reports its death. */
    log_forwarder_wait(log_forwarder, news.stderr_tail, sizeof news.stderr_tail);
    news.exited = true;
    send(PARENT_FD, &news, sizeof news, MSG_NOSIGNAL);
    log_forwarder_free(log_forwarder);
    return 0;
}
