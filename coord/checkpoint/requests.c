#include "coord/checkpoint/requests.h"

#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/job/checkpoints.h"
#include "coord/membership/nodes.h"

enum { PIN_MS = 10000, VERIFYING_MS = 1000 };

struct keep requests_keep_list(const struct coord *coord)
{
    struct keep keep = {.run_id = coord->store.stored.keep.run_id,
                        coord->job.record.previous_runs,
                        coord->job.record.previous_runs_count,
                        coord->job.record.corrupt};
    /* The pin goes first, because brokers take the last of the list for the newest. */
    if (coord->now_ms < coord->leases.pinned_until_ms && coord->store.stored.keep.saves_count > 0)
        *APPEND(&keep, saves) = coord->leases.pin;
    EACH (id, &coord->store.stored.keep, saves)
        *APPEND(&keep, saves) = *id;
    return keep;
}

bool requests_take_leases(struct coord *coord, const struct ask_catalog *ask)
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
        return false;
    leases->verification = ask->verification;
    leases->verifying_until_ms = coord->now_ms + VERIFYING_MS;
    return !same;
}

void requests_drop_pin(struct coord *coord)
{
    coord->leases.pinned_until_ms = 0;
}

void requests_send_catalog(struct coord *coord, uint64_t client)
{
    struct catalog catalog = {coord->job.record.checkpoints, coord->job.record.checkpoints_count};
    EACH_WITH_DISK (node, coord) {
        for (enum storage_kind kind = 0; kind < copy_index_storages_expected(coord, node); kind++) {
            const struct inventory *storage = copy_index_storage(coord, node, kind);
            *APPEND(&catalog, locations) =
                (struct location){node->name, node->incarnation, kind,
                                  storage == NULL ? (struct inventory){0} : *storage};
        }
    }
    EACH (checkpoint, &coord->job.record, checkpoints)
        if (checkpoint->gone_since_ms != 0)
            *APPEND(&catalog, gone) = checkpoint->id;
    context_send(coord, TO_CLIENT, client, (struct message){MSG_CATALOG, .catalog = catalog});
    free(catalog.locations);
    free(catalog.gone);
}
