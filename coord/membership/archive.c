#include "coord/membership/archive.h"

#include "coord/membership/nodes.h"

/* Its process is started again at once, so an absence is short unless something is wrong. */
enum { ABSENCE_MS = 10000 };

void archive_init(struct coord *coord)
{
    nodes_reset(coord, &coord->membership.archive, ARCHIVE_NAME, 0);
    coord->membership.archive.state = NODE_DOWN;
}

bool archive_on_heartbeat(struct coord *coord, struct message *message)
{
    struct node *archive = &coord->membership.archive;
    const struct heartbeat *heartbeat = &message->heartbeat;
    uint64_t incarnation = message->envelope.sender;
    if (!coord->options.archive || heartbeat->storages_count != 1 || heartbeat->exiting ||
        (incarnation == archive->incarnation && heartbeat->number <= archive->heartbeat->number) ||
        (same_folder(incarnation, archive->incarnation) && incarnation < archive->incarnation))
        return false;
    message_unref(archive->message);
    if (incarnation != archive->incarnation)
        nodes_reset(coord, archive, ARCHIVE_NAME, incarnation);
    archive->state = NODE_UP;
    archive->message = message_ref(message);
    archive->heartbeat = heartbeat;
    archive->heard_at_ms = coord->now_ms;
    return true;
}

bool archive_expire(struct coord *coord)
{
    struct node *archive = &coord->membership.archive;
    if (!node_is_member(archive) || !context_is_due(coord, archive->heard_at_ms + SILENCE_MS))
        return false;
    archive->state = NODE_DOWN;
    return true;
}

bool archive_is_expected(const struct coord *coord)
{
    return coord->options.archive && coord->membership.archive.state == NODE_DOWN &&
           coord->now_ms < coord->membership.archive.heard_at_ms + ABSENCE_MS;
}

const char *archive_problem(const struct coord *coord)
{
    bool absent = coord->options.archive && coord->membership.archive.state == NODE_DOWN;
    return absent && !archive_is_expected(coord)
               ? "the process that keeps the coordinator's copy does not run; see the "
                 "coordinator's output"
               : NULL;
}
