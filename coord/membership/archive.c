/* The whole copy of each checkpoint that is kept on the coordinator's machine.
 *
 * It is held by a broker of its own, the archive, which has no workers and is in no plan. To the
 * copy index and the copies it is a node like any other, and to all else it does not exist. */
#include "coord/core.h"

/* Its process is started again at once, so an absence is short unless something is wrong. */
enum { ABSENCE_MS = 10000 };

static const struct heartbeat no_heartbeat;

void archive_begin(struct coord *coord)
{
    coord->archive = (struct node){ARCHIVE_NAME, .state = NODE_DOWN, .heartbeat = &no_heartbeat,
                                   .heard_at_ms = coord->now_ms};
}

void archive_on_heartbeat(struct coord *coord, struct message *message)
{
    struct node *archive = &coord->archive;
    const struct heartbeat *heartbeat = &message->heartbeat;
    uint64_t incarnation = message->envelope.sender;
    if (!coord->options.archive || heartbeat->storages_count != 1 || heartbeat->exiting ||
        (incarnation == archive->incarnation && heartbeat->number <= archive->heartbeat->number) ||
        (same_folder(incarnation, archive->incarnation) && incarnation < archive->incarnation))
        return;
    message_unref(archive->message);
    if (incarnation != archive->incarnation)
        archive_begin(coord);
    archive->incarnation = incarnation;
    archive->state = NODE_UP;
    archive->message = message_ref(message);
    archive->heartbeat = heartbeat;
    archive->heard_at_ms = coord->now_ms;
    membership_take_events(coord, archive);
    copy_index_on_heartbeat(coord, archive);
    send_heartbeat_reply(coord, archive);
}

void archive_advance(struct coord *coord)
{
    struct node *archive = &coord->archive;
    if (!node_is_member(archive) || !coord_is_due(coord, archive->heard_at_ms + SILENCE_MS))
        return;
    archive->state = NODE_DOWN;
    archive->stock = coord->replication.due_ms = 0;
}

bool archive_is_expected(const struct coord *coord)
{
    return coord->options.archive && coord->archive.state == NODE_DOWN &&
           coord->now_ms < coord->archive.heard_at_ms + ABSENCE_MS;
}

const char *archive_problem(const struct coord *coord)
{
    bool absent = coord->options.archive && coord->archive.state == NODE_DOWN;
    return absent && !archive_is_expected(coord)
               ? "the process that keeps the coordinator's copy does not run; see the "
                 "coordinator's output"
               : NULL;
}
