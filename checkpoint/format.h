/* format.h: a checkpoint's names, manifest and share files. docs/checkpoints.md specifies them. */
#ifndef PACE_FORMAT_H
#define PACE_FORMAT_H

#include "checkpoint/disk.h"
#include "common/control.h"
#include "common/snapshot.h"

#define CHECKPOINTS_FOLDER "checkpoints"
#define MANIFEST_FILE "manifest.json"

struct file_name {
    char text[96];
};

struct file_name save_folder_name(struct save_id id);
struct file_name share_file_name(uint32_t share, uint32_t shares);

/* False for a name that is not Paceline's. A folder's name does not hold the state's plan. */
bool save_folder_parse(const char *name, struct save_id *id);
bool share_file_parse(const char *name, struct share_id *id);

struct manifest_share {
    const char *file;
    uint64_t size, hash;
    uint64_t begin, end; /* Of the state's image. */
};

struct manifest {
    const char *format;
    uint32_t version;
    struct save_id id;
    struct spec job;
    struct manifest_share *shares;
    uint32_t shares_count;
    struct tree state;
};

bool manifest_write(struct disk *disk, const char *folder, const struct seal *seal,
                    const struct tree *state, uint64_t image_size, struct error *error);

/* Only wrong contents are damage. A file that cannot be read now may be sound, and is kept. */
enum reading { READ_SOUND, READ_DAMAGED, READ_FAILED };

/* Reads and checks an untrusted manifest, into `arena`. */
enum reading manifest_read(struct disk *disk, const char *folder, struct manifest *manifest,
                           struct arena *arena, struct error *error);

bool share_write(struct disk *disk, const char *folder, struct share_id id,
                 const struct snapshot *snapshot, struct share_file *file, struct error *error);

/* Checks a share against the manifest, and gives it as a snapshot buffer with a reference. */
enum reading share_read(struct disk *disk, const char *folder, const struct manifest *manifest,
                        uint32_t share, struct pool *pool, struct span *out, struct error *error);

#endif
