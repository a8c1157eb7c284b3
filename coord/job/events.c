#include "coord/job/events.h"

#include <stdarg.h>
#include <stdio.h>

#include "coord/job/faults.h"

void events_emit_full(struct coord *coord, struct event event)
{
    event.step = coord->job.head;
    event.loss = coord->job.progress.loss;
    event.lr = coord->job.progress.lr;
    context_send(coord, TO_DATABASE, 0, (struct message){MSG_EVENT, .event = event});
    faults_on_event(coord, &event);
}

void events_emit(struct coord *coord, enum event_kind kind, const char *node, const char *worker,
                 const char *format, ...)
{
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    events_emit_full(coord,
                     (struct event){.kind = kind, .node = node, .worker = worker, .text = text});
}
