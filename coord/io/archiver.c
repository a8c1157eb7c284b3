#include "coord/io/archiver.h"

#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/proto/checkpoint.h"

enum { FIRST_PAUSE_MS = 100, LONGEST_PAUSE_MS = 30000, FAREWELL_MS = 5000, POLL_MS = 2 };

void archiver_open(struct archiver *archiver, const char *dir, const struct address *coord,
                   const char *key_file)
{
    struct strings *arguments = &archiver->arguments;
    strings_add(arguments, "node");
    strings_add(arguments, "--supervised");
    strings_add(arguments, "--workers=0");
    strings_add(arguments, "--name=" ARCHIVE_NAME);
    strings_add(arguments, "--dir=%s/" NODES_FOLDER "/" ARCHIVE_NAME, dir);
    strings_add(arguments, "--coord=%s", address_format(coord).text);
    if (key_file != NULL)
        strings_add(arguments, "--key=%s", key_file);
}

static void plan_restart(struct archiver *archiver)
{
    uint64_t now_ms = clock_now_ms();
    bool has_lasted = now_ms > archiver->start_at_ms + LONGEST_PAUSE_MS;
    archiver->pid = 0;
    archiver->pause_ms = has_lasted
                             ? FIRST_PAUSE_MS
                             : min_u64(2 * archiver->pause_ms + FIRST_PAUSE_MS, LONGEST_PAUSE_MS);
    archiver->start_at_ms = now_ms + archiver->pause_ms;
}

void archiver_advance(struct archiver *archiver)
{
    struct error error;
    if (archiver->arguments.items_count == 0 || archiver->pid != 0 ||
        clock_now_ms() < archiver->start_at_ms)
        return;
    archiver->start_at_ms = clock_now_ms();
    archiver->pid =
        spawn_self(&(struct spawn){&archiver->arguments, .dies_with_parent = true}, &error);
    if (archiver->pid > 0)
        return;
    log_warning("%s", error.text);
    plan_restart(archiver);
}

void archiver_on_exit(struct archiver *archiver, pid_t pid)
{
    if (pid == archiver->pid)
        plan_restart(archiver);
}

void archiver_close(struct archiver *archiver, bool dismissed)
{
    strings_clear(&archiver->arguments);
    if (archiver->pid == 0)
        return;
    /* A process that has not yet reached the coordinator exits on SIGTERM. */
    kill(archiver->pid, SIGTERM);
    uint64_t deadline_ms = dismissed ? clock_now_ms() + FAREWELL_MS : 0;
    while (waitpid(archiver->pid, NULL, WNOHANG) == 0) {
        if (clock_now_ms() >= deadline_ms) {
            kill(archiver->pid, SIGKILL);
            return;
        }
        poll(NULL, 0, POLL_MS);
    }
}
