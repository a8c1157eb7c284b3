/* save.h: one checkpoint's folder, and the copies of shares in it.
 *
 * Shares are written first and the manifest last, each under a temporary name. So whatever a crash
 * leaves is either without a manifest, and counts for nothing, or has whole files. */
#ifndef PACE_CHECKPOINT_STORE_SAVE_H
#define PACE_CHECKPOINT_STORE_SAVE_H

#include "checkpoint/format/format.h"

struct save {
    struct disk *disk;
    struct save_id id;
    uint32_t folder; /* An index into its storage's folders. */
    char *path;
    struct stored_copy *stored_copies; /* Each owns its `flaw` text. */
    uint32_t stored_copies_count;
    struct strings new_flaws; /* Flaws found since the owner last cleared this list. */
    bool had_files;           /* The scan found files of Paceline's. */
    /* The digest of its frozen tensors, or 0. It is NEVER while its manifest cannot be read. */
    uint64_t frozen;
    bool frozen_is_flawed; /* Their file has been found so since the owner last cleared this. */
    /* The state's tree, kept while some shares still lack their manifest. */
    struct arena *arena;
    struct snapshot state;
    struct save *prev, *next;
};

/* Touches no file. */
struct save *save_new(struct disk *disk, const char *storage_folder, uint32_t folder,
                      struct save_id id);
void save_free(struct save *save);

/* Scans that save's folder and appends it, unless `list` has it. */
bool saves_add(struct disk *disk, const char *storage_folder, uint32_t folder, struct save_id id,
               struct save **list, struct error *error);

/* Scans a storage folder, and appends the saves that `list` lacks. */
bool saves_find(struct disk *disk, const char *storage_folder, uint32_t folder, struct save **list,
                struct error *error);

/* Rebuilds the list of copies from the manifest and the files' sizes. False if the folder cannot be
 * listed. */
bool save_scan(struct save *save);

/* Checks that the known files are still there. */
void save_stat_check(struct save *save);

/* NULL if the save has no copy of that share. */
struct stored_copy *save_stored_copy(const struct save *save, struct share_id id);

bool save_has_manifest(const struct save *save); /* Whether any of its copies has had a manifest. */
bool save_is_complete(const struct save *save);

/* It has shares without a manifest, or a manifest without shares. */
static inline bool save_is_partial(const struct save *save)
{
    return save->had_files && save->stored_copies_count == 0;
}

/* Its copy of the frozen share, or NULL. */
struct stored_copy *save_frozen_copy(const struct save *save);

/* Takes over what another save has found wrong with the file of frozen tensors that both use. */
void save_share_flaw(struct save *save, const struct stored_copy *flawed);

/* Writes a share. It takes `*arena`, which holds the snapshot's tree, if it needs the tree. For a
 * snapshot that omits its frozen tensors, `same` is another save's copy of those. */
bool save_write(struct save *save, struct share_id id, const struct snapshot *snapshot,
                const struct stored_copy *same, struct arena **arena, struct error *error);

/* Counts a share that another node has written here. That needs the state's tree, so it does
 * nothing unless this save has a written share of its own. */
void save_adopt(struct save *save, struct share_id id, struct share_file file);

/* Makes the written shares durable by writing the manifest. On failure they count as never
 * written. */
bool save_write_manifest(struct save *save, const struct manifest_info *manifest_info,
                         struct error *error);

/* These record what they find in the copies' conditions. */
bool save_read_manifest(struct save *save, struct manifest *manifest, struct arena *arena);
bool save_read(struct save *save, struct stored_copy *stored_copy, struct pool *pool,
               struct span *out);
void save_check(struct save *save, struct stored_copy *stored_copy);
void save_check_part(struct save *save, struct stored_copy *stored_copy,
                     struct share_checker *checker, uint64_t most);

/* A file that is not Paceline's stays, and so does its folder. */
bool save_remove(struct save *save, struct error *error);

#endif
