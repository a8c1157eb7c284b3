/* catalog_client.h: a job's checkpoints and their copies, from its coordinator or else from its
 * folders.
 */
#ifndef PACE_CLI_CATALOG_CLIENT_H
#define PACE_CLI_CATALOG_CLIENT_H

#include "checkpoint/store/save.h"
#include "cli/client.h"
#include "common/os/folder.h"

struct catalog_client {
    struct client client;
    struct catalog catalog;
    struct message *answer; /* Holds the catalog, if the job is running. */
    bool all_here;          /* A node's folder that is not among the locations is lost. */
    bool one_node;          /* The folder is a node's, which has only some of the shares. */
    /* These hold the catalog if the job is not running. */
    struct disk disk;
    struct arena *arena;
    struct save *saves;
    struct strings texts;
    struct record places_record; /* Zeroed unless --dir is a place that has one. */
};

/* With a `verification` in the request, the copies of a job that is not running are checked here.
 * Call catalog_client_close() on failure too. */
bool catalog_client_open(struct catalog_client *catalog_client, const struct options *options,
                         struct ask_catalog request);

/* Asks the coordinator again. */
bool catalog_client_refresh(struct catalog_client *catalog_client, struct ask_catalog request);

/* As client_close(). */
int catalog_client_close(struct catalog_client *catalog_client, bool ok);

struct found {
    const struct location *location;
    const struct stored_copy *stored_copy;
};

/* The copies of one share that are on a disk, or should be. The caller frees the items. */
struct found_copies {
    struct found *items;
    uint32_t items_count;
};

struct found_copies catalog_client_find(const struct catalog_client *catalog_client,
                                        const struct checkpoint *checkpoint, uint32_t share);

bool found_is_intact(struct found found, const struct checkpoint *checkpoint);
const char *found_place(struct found found);
struct path found_folder(struct found found);

/* The fewest intact copies that any of its shares has. */
uint32_t catalog_copies(const struct catalog_client *catalog_client,
                        const struct checkpoint *checkpoint);

/* Only a running job can say so. Otherwise a share that is not here may be on another machine. */
bool catalog_client_is_gone(const struct catalog_client *catalog_client,
                            const struct checkpoint *checkpoint);

/* False for a job's `checkpoints` folder itself. */
bool is_above_saves(const char *shared_dir, struct error *error);

/* False where a job would start afresh because its checkpoints were given under the wrong flag. */
bool folders_are_in_place(const struct options *options, struct error *error);

#endif
