/* The coordinator's side of the `paceline checkpoint` commands. */
#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

enum { PIN_MS = 10000, VERIFYING_MS = 1000 };

struct keep catalog_keep(const struct coord *coord)
{
    struct keep keep = {.run_id = coord->stored.keep.run_id,
                        coord->record.previous_runs,
                        coord->record.previous_runs_count,
                        coord->record.corrupt};
    /* The last of the list is the newest, which says what is obsolete. */
    if (coord->now_ms < coord->leases.pinned_until_ms && coord->stored.keep.saves_count > 0)
        *APPEND(&keep, saves) = coord->leases.pin;
    EACH (id, &coord->stored.keep, saves)
        *APPEND(&keep, saves) = *id;
    return keep;
}

static void take_leases(struct coord *coord, const struct ask_catalog *ask)
{
    struct leases *leases = &coord->leases;
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    struct save_id pin = ask->pin_newest && newest != NULL ? newest->id : ask->pin;
    if (pin.plan != 0) {
        leases->pin = pin;
        leases->pinned_until_ms = coord->now_ms + PIN_MS;
    }
    bool same = ask->verification == leases->verification;
    /* A second client waits for the first. */
    if (ask->verification == 0 || (!same && coord->now_ms < leases->verifying_until_ms))
        return;
    leases->verification = ask->verification;
    leases->verifying_until_ms = coord->now_ms + VERIFYING_MS;
    EACH_WITH_DISK (node, coord)
        if (!same && node_is_member(node))
            send_heartbeat_reply(coord, node);
}

static void send_catalog(struct coord *coord, uint64_t client)
{
    struct catalog catalog = {coord->record.checkpoints, coord->record.checkpoints_count};
    EACH_WITH_DISK (node, coord) {
        for (enum storage_kind kind = 0; kind < shared_dir_storages_expected(coord, node); kind++) {
            const struct inventory *storage = copy_index_storage(coord, node, kind);
            *APPEND(&catalog, locations) =
                (struct location){node->name, node->incarnation, kind,
                                  storage == NULL ? (struct inventory){0} : *storage};
        }
    }
    EACH (checkpoint, &coord->record, checkpoints)
        if (checkpoint->gone_since_ms != 0)
            *APPEND(&catalog, gone) = checkpoint->id;
    coord_send(coord, TO_CLIENT, client, (struct message){MSG_CATALOG, .catalog = catalog});
    free(catalog.locations);
    free(catalog.gone);
}

void catalog_on_message(struct coord *coord, const struct message *message, uint64_t from)
{
    if (message->type == MSG_ASK_CATALOG) {
        take_leases(coord, &message->ask_catalog);
        send_catalog(coord, from);
    }
}
