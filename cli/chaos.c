#include "cli/chaos.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/process.h"
#include "common/util/xalloc.h"

/* Some freezes end within the default patience, and most outlast it. */
enum { LONGEST_FREEZE_MS = 4000 };

struct frozen {
    int pidfd;
    pid_t pid;
    uint64_t until_ms;
};

struct victim {
    pid_t pid;
    const char *role, *name;
    uint32_t candidates; /* That it was drawn from. */
};

/* Above 0, and up to 1. */
static double chance(void)
{
    return (double)((random_id() >> 11) + 1) * 0x1p-53;
}

static bool send_signal(int pidfd, int number)
{
    return syscall(SYS_pidfd_send_signal, pidfd, number, NULL, 0) == 0;
}

static void consider(const struct chaos *chaos, struct victim *victim, uint32_t pid,
                     const char *role, const char *name)
{
    EACH (frozen, chaos, frozen)
        if (frozen->pid == (pid_t)pid)
            return;
    if (pid != 0 && chance() * ++victim->candidates <= 1)
        *victim = (struct victim){(pid_t)pid, role, name, victim->candidates};
}

static struct victim choose(const struct chaos *chaos, const struct status *status)
{
    struct victim victim = {0};
    consider(chaos, &victim, status->coordinator.pid, "the coordinator", "");
    EACH (node, status, nodes) {
        consider(chaos, &victim, node->pid, "node ", node->name);
        consider(chaos, &victim, node->checkpoint_pid, "the checkpoint service of ", node->name);
        EACH (worker, node, workers)
            consider(chaos, &victim, worker->pid, "worker ", worker->name);
    }
    return victim;
}

/* The status may be old and its pid another process's by now, so the process is pinned first. */
static bool strike(struct chaos *chaos, struct display *display, struct victim victim)
{
    int pidfd = victim.pid == 0 ? -1 : (int)syscall(SYS_pidfd_open, victim.pid, 0);
    bool freeze = chance() <= 0.5;
    struct strbuf line;
    if (pidfd < 0)
        return false;
    if (!is_descendant(victim.pid) || !send_signal(pidfd, freeze ? SIGSTOP : SIGKILL)) {
        close(pidfd);
        return false;
    }
    uint64_t ms = (uint64_t)(chance() * LONGEST_FREEZE_MS);
    if (freeze) {
        *APPEND(chaos, frozen) = (struct frozen){pidfd, victim.pid, clock_now_ms() + ms};
        strbuf_set(&line, "chaos: froze %s%s for %.1f seconds", victim.role, victim.name,
                   (double)ms / 1000);
    } else {
        close(pidfd);
        strbuf_set(&line, "chaos: killed %s%s", victim.role, victim.name);
    }
    display_say(display, LEVEL_INFO, line.text);
    return true;
}

/* Returns when the next is due. */
static uint64_t thaw(struct chaos *chaos, uint64_t now_ms)
{
    uint64_t next_ms = NEVER;
    for (uint32_t i = chaos->frozen_count; i-- > 0;) {
        struct frozen *frozen = &chaos->frozen[i];
        if (frozen->until_ms > now_ms) {
            next_ms = min_u64(next_ms, frozen->until_ms);
            continue;
        }
        send_signal(frozen->pidfd, SIGCONT);
        close(frozen->pidfd);
        *frozen = chaos->frozen[--chaos->frozen_count];
    }
    return next_ms;
}

void chaos_end(struct chaos *chaos)
{
    thaw(chaos, NEVER);
    free(chaos->frozen);
    *chaos = (struct chaos){0};
}

uint64_t chaos_advance(struct chaos *chaos, struct display *display)
{
    const struct status *status = display->status == NULL ? NULL : &display->status->status;
    uint64_t now_ms = clock_now_ms();
    if (chaos->interval_ms == 0 || status == NULL || status->plan == 0)
        return thaw(chaos, now_ms);
    /* What follows the loop is the program's own, and is not run again. */
    if (display->ended || job_has_ended(status->state)) {
        chaos_end(chaos);
        return NEVER;
    }
    if (chaos->strike_at_ms == 0 ||
        (now_ms >= chaos->strike_at_ms && strike(chaos, display, choose(chaos, status))))
        chaos->strike_at_ms = now_ms + (uint64_t)(-log(chance()) * (double)chaos->interval_ms);
    return min_u64(thaw(chaos, now_ms), chaos->strike_at_ms > now_ms ? chaos->strike_at_ms : NEVER);
}
