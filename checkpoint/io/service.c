#include "checkpoint/io/service.h"

#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>
#include <utlist.h>

#include "checkpoint/io/any_disk.h"
#include "checkpoint/store/store.h"
#include "common/os/channel.h"
#include "common/os/limits.h"
#include "common/os/log.h"
#include "common/os/process.h"
#include "common/util/xalloc.h"

/* How soon memory is given back once the broker has returned it. */
enum { TRIM_MS = 2000 };

static bool send_all(struct channel *channel, struct outbox *outbox, struct error *error)
{
    bool ok = true;
    if (outbox->out_of_memory)
        out_of_memory();
    for (struct action *action; (action = outbox_take(outbox)) != NULL; action_free(action))
        ok = ok && channel_send(channel, action, error);
    return ok && channel_flush(channel, true, error);
}

static struct channel *to_broker;

/* A bucket may be slow for long without hanging. */
static void tell_still_at_work(void)
{
    struct outbox outbox = {0};
    struct error ignored;
    outbox_send(&outbox, TO_BROKER, 0, &(struct message){.type = MSG_STILL_AT_WORK});
    send_all(to_broker, &outbox, &ignored);
    outbox_clear(&outbox);
}

int service_main(enum storage_kind kind, char *const *folders)
{
    log_as_daemon();
    /* A signal to the whole cluster must not cut a save short. The broker says when to exit. */
    close(signals_open());
    signal(SIGXFSZ, SIG_IGN);
    /* Being woken must not take a core from a worker that is still copying its share. */
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    struct disk disk = disk_any(tell_still_at_work);
    struct pool pool = {.shared = true, .lazy = true, .available = machine_memory_available};
    struct outbox outbox = {0};
    struct error error;
    struct channel *channel = to_broker = or_abort(channel_new(PARENT_FD));
    struct store *store = store_new(&disk, kind, folders, &pool, &outbox);
    struct message *requests = NULL;
    enum channel_state state = CHANNEL_OPEN;
    while (state == CHANNEL_OPEN) {
        struct pollfd item = {PARENT_FD, POLLIN, 0};
        if (!send_all(channel, &outbox, &error)) {
            state = CHANNEL_BROKEN;
        } else if (requests != NULL) {
            struct message *request = requests;
            DL_DELETE(requests, request);
            store_handle(store, request);
            message_unref(request);
        } else {
            item.events |= channel_is_blocked(channel) ? POLLOUT : 0;
            if (poll(&item, 1, pool.entries == NULL ? -1 : TRIM_MS) == 0)
                pool_trim(&pool);
            state = channel_receive(channel, &requests, &error);
        }
    }
    if (state == CHANNEL_BROKEN)
        log_error("the checkpoint service cannot go on: %s", error.text);
    messages_clear(&requests);
    store_free(store);
    outbox_clear(&outbox);
    channel_free(channel);
    pool_clear(&pool);
    return state == CHANNEL_BROKEN ? EXIT_FAILED : 0;
}
