#include "coord/monitor/downloads.h"

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"

/* A worker that has got nothing of its state for this long is named. */
enum { NO_PROGRESS_MS = 5000, MAX_SHOWN = 16 };

static const struct download *state_download(const struct node *node)
{
    EACH (download, node->heartbeat, downloads)
        if (node_is_member(node) && download->kind == DOWNLOAD_STATE)
            return download;
    return NULL;
}

/* Names the first worker of the node that waits for a state. */
static struct strbuf name_joiner(const struct node *node)
{
    struct strbuf name;
    strbuf_set(&name, "%s", node->name);
    for (uint32_t i = node->heartbeat->workers_count; i > 0; i--)
        if (node->heartbeat->workers[i - 1].admitted &&
            node->heartbeat->workers[i - 1].holds.plan == 0)
            strbuf_set(&name, "%s.%u", node->name, i - 1);
    return name;
}

static struct strbuf describe_progress(const struct download *download)
{
    struct strbuf text = {""};
    if (download->size > 0)
        strbuf_set(&text, ": it has %.1f of %.1f MiB", (double)download->received / MIB,
                   (double)download->size / MIB);
    if (text_is_set(download->problem))
        strbuf_set(&text, "%s: %s", text.text, download->problem);
    return text;
}

bool downloads_explain_wait(const struct coord *coord, struct strbuf *reason)
{
    EACH (node, &coord->membership, nodes) {
        const struct download *download = state_download(node);
        for (uint32_t i = 0; download != NULL && i < node->heartbeat->workers_count; i++) {
            if (!planned_has_slots(coord, node, i) || node->heartbeat->workers[i].holds.plan != 0)
                continue;
            strbuf_set(reason, "step %" PRIu64 " is waiting for %s.%u to get the state%s",
                       coord->job.head, node->name, i, describe_progress(download).text);
            return true;
        }
    }
    return false;
}

void downloads_explain_stall(const struct coord *coord, struct strbuf *reason)
{
    EACH (node, &coord->membership, nodes) {
        const struct download *download = state_download(node);
        if (download != NULL && download->stalled_ms >= NO_PROGRESS_MS)
            strbuf_set(
                reason, "%s is joining, and has got none of the state for %d seconds or more%s",
                name_joiner(node).text, NO_PROGRESS_MS / 1000, describe_progress(download).text);
    }
}

void downloads_describe(const struct coord *coord, struct status *status, struct arena *arena)
{
    status->transfers = or_abort(arena_alloc(arena, MAX_SHOWN, sizeof *status->transfers));
    EACH_WITH_DISK (node, coord) {
        EACH (download, node->heartbeat, downloads) {
            const struct node *source = nodes_find(coord, download->from);
            if (node_is_member(node) && status->transfers_count < MAX_SHOWN)
                status->transfers[status->transfers_count++] =
                    (struct transfer_status){download->kind,   source == NULL ? "" : source->name,
                                             node->name,       download->received,
                                             download->size,   (double)download->stalled_ms / 1000,
                                             download->problem};
        }
    }
}
