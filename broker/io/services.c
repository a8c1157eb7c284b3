#include "broker/io/services.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <utlist.h>

#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/xalloc.h"

/* The broker hears only that the service has died. */
static void give_up(struct service *service, const struct error *error)
{
    if (!service->has_failed)
        log_warning("cannot use a checkpoint service: %s", error->text);
    service->has_failed = true;
}

static void start(struct service *service, const char *shared_dir,
                  const struct node_options *options)
{
    struct strings arguments = {0};
    strings_add(&arguments, SERVICE_COMMAND);
    /* Like a shared dir, the archive keeps its last complete checkpoint if it lacks the newer ones.
     */
    strings_add(&arguments, "%s",
                storage_kind_names[node_is_archive(options) ? STORAGE_SHARED : service->kind]);
    strings_add(&arguments, "%s",
                path_absolute(shared_dir != NULL ? shared_dir : options->dir).text);
    EACH (folder, &options->also_hold, items)
        if (shared_dir == NULL)
            strings_add(&arguments, "%s", path_absolute(*folder).text);
    int fd = spawn_with_socket((struct spawn){.arguments = &arguments, .dies_with_parent = true},
                               SOCK_STREAM, &service->pid);
    service->channel = fd < 0 ? NULL : or_abort(channel_new(fd));
    service->is_new = fd >= 0;
    service->has_failed = false;
    if (fd < 0) {
        struct error error;
        error_set(&error, "%s", strerror(errno));
        give_up(service, &error);
    }
    strings_clear(&arguments);
}

void service_act(struct service *service, const struct action *action,
                 const struct node_options *options)
{
    struct error error;
    if (action->kind == DO_START_SERVICE)
        start(service, action_text(action), options);
    else if (service->channel != NULL && action->kind == DO_KILL_SERVICE)
        service->has_failed = true;
    else if (service->channel != NULL && !channel_send(service->channel, action, &error))
        give_up(service, &error);
}

void service_flush(struct service *service, bool eager)
{
    struct error error;
    if (service->channel != NULL && !channel_flush(service->channel, eager, &error))
        give_up(service, &error);
}

void service_handle(struct service *service, bool readable, struct event_sink sink)
{
    struct message *messages = NULL;
    struct error error;
    struct broker_event event = {ON_SERVICE_STARTED, .storage = service->kind,
                                 .pid = (uint32_t)service->pid, .how = "has died"};
    if (service->is_new) {
        service->is_new = false;
        sink.take(sink.context, &event);
    }
    enum channel_state state =
        readable ? channel_receive(service->channel, &messages, &error) : CHANNEL_OPEN;
    if (state == CHANNEL_BROKEN)
        give_up(service, &error);
    service->has_failed |= state == CHANNEL_CLOSED;
    for (event.kind = ON_SERVICE_MESSAGE; (event.message = messages) != NULL;
         message_unref(event.message)) {
        DL_DELETE(messages, event.message);
        sink.take(sink.context, &event);
    }
    if (!service->has_failed)
        return;
    /* A service that is stuck in disk I/O dies later, and is not waited for. */
    if (service->pid > 0)
        kill(service->pid, SIGKILL);
    channel_free(service->channel);
    *service = (struct service){service->kind};
    event.kind = ON_SERVICE_EXITED;
    sink.take(sink.context, &event);
}
