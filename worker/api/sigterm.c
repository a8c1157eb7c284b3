#include "worker/api/sigterm.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static _Atomic(pace_job *) catcher;
static atomic_bool caught;
static pid_t owner;

static void on_sigterm(int number)
{
    int saved = errno;
    /* A forked child, such as a data loader, has no part in the job. */
    if (getpid() != owner)
        raise(number);
    caught = true;
    pace_job_preempt(catcher);
    errno = saved;
}

void sigterm_catch(pace_job *job)
{
    struct sigaction before;
    pace_job *none = NULL;
    if (!atomic_compare_exchange_strong(&catcher, &none, job))
        return;
    owner = getpid();
    if (sigaction(SIGTERM, NULL, &before) == 0 && before.sa_handler == SIG_DFL)
        sigaction(
            SIGTERM,
            &(struct sigaction){.sa_handler = on_sigterm, .sa_flags = SA_RESETHAND | SA_RESTART},
            NULL);
}

void sigterm_release(pace_job *job)
{
    struct sigaction now;
    if (catcher != job || getpid() != owner)
        return;
    if (sigaction(SIGTERM, NULL, &now) == 0 && now.sa_handler == on_sigterm)
        signal(SIGTERM, SIG_DFL);
    catcher = NULL;
    if (atomic_exchange(&caught, false))
        kill(owner, SIGTERM);
}
