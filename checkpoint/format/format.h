/* format.h: the on-disk format of a checkpoint: its names, manifest and share files. See
 * docs/checkpoint-format.md. */
#ifndef PACE_CHECKPOINT_FORMAT_FORMAT_H
#define PACE_CHECKPOINT_FORMAT_FORMAT_H

#include "checkpoint/format/disk.h"
#include "common/proto/checkpoint.h"
#include "common/tensor/snapshot.h"
#include "common/util/path.h"

#define CHECKPOINTS_FOLDER "checkpoints"
#define MANIFEST_FILE "manifest.json"

struct file_name {
    char text[96];
};

struct file_name save_folder_name(struct save_id id);

/* From the save's folder. The file of frozen tensors, which have that digest, lies beside it. */
struct file_name share_file_name(struct share_id id, uint64_t frozen);

struct path save_path(const char *storage_folder, struct save_id id);
struct path share_path(const char *save_folder, struct share_id id, uint64_t frozen);

static inline struct path checkpoint_share_path(const char *save_folder,
                                                const struct checkpoint *checkpoint, uint32_t share)
{
    return share_path(save_folder,
                      (struct share_id){checkpoint->id, share, checkpoint->files_count},
                      checkpoint->files[share].frozen);
}

/* The folder that holds the saves' folders and the frozen tensors. */
struct path checkpoints_path(const char *save_folder);
struct file_name frozen_file_name(uint64_t run_id, uint64_t frozen);

/* False for a name that is not Paceline's. A folder's name does not hold the state's plan. */
bool save_folder_parse(const char *name, struct save_id *id);
bool share_file_parse(const char *name, struct share_id *id);

/* The digest in the name of a file of this run's job, temporary or not. 0 for any other name. */
uint64_t frozen_file_parse(const char *name, uint64_t run_id);

struct manifest_share {
    const char *file;
    uint64_t size, hash;
    uint64_t begin, end; /* Its range of the state's flat buffer. */
    uint64_t frozen;
};

static inline struct share_file manifest_file(const struct manifest_share *share)
{
    return (struct share_file){share->size, share->hash, share->frozen};
}

struct manifest {
    const char *format;
    uint32_t version;
    struct save_id id;
    struct spec job;
    uint32_t threads;
    struct manifest_share *shares;
    uint32_t shares_count;
    struct tree state;
    uint64_t resumed_from;
    struct description description;
    struct origin origin;
    struct early_end early_end;
    struct passes passes;
    uint64_t flat_size; /* Not stored. */
};

bool manifest_write(struct disk *disk, const char *folder,
                    const struct manifest_info *manifest_info, const struct tree *state,
                    uint64_t flat_size, struct error *error);

/* These return COPY_DURABLE for an intact file. Otherwise the error names the file. Only wrong
 * contents count as damage, since a file that cannot be read now may be intact. */

/* Reads and checks an untrusted manifest, into `arena`. */
enum condition manifest_read(struct disk *disk, const char *folder, struct manifest *manifest,
                             struct arena *arena, struct error *error);

/* Checks only the file's size. */
enum condition share_stat(struct disk *disk, const char *folder, const struct stored_copy *share,
                          struct error *error);

/* Checks the whole file's hash, using little memory. */
enum condition share_check(struct disk *disk, const char *folder, const struct stored_copy *share,
                           struct error *error);

/* How far the check of a file has come. */
struct share_checker {
    struct share_file file;
    uint64_t at;
    void *hash;
};

/* The same in several calls, each of which reads at most `most` bytes. Damage shows at the end of
 * the file, and the check then begins again, as it does for another file. */
enum condition share_check_part(struct disk *disk, const char *folder,
                                const struct stored_copy *share, struct share_checker *checker,
                                uint64_t most, struct error *error);
void share_checker_clear(struct share_checker *checker);

/* Reads and checks a share. `out` gets a reference to a snapshot buffer. Of `state`, only the tree
 * and `flat_size` are used. */
enum condition share_read(struct disk *disk, const char *folder, const struct stored_copy *share,
                          struct snapshot state, struct pool *pool, struct span *out,
                          struct error *error);

bool share_write(struct disk *disk, const char *folder, struct share_id id,
                 const struct snapshot *snapshot, struct share_file *file, struct error *error);

/* The size and hash that the snapshot's file would have. */
struct share_file share_measure(const struct snapshot *snapshot);

/* The safetensors format's own limit on a header. */
enum { MAX_HEADER = 100000000 };

/* Helpers for writing safetensors files. They take ownership of a shape or a finished header. */
struct json_t;
struct json_t *safetensors_header_new(void);
struct json_t *safetensors_shape(const struct entry *entry);
void safetensors_add(struct json_t *header, const char *name, enum dtype dtype,
                     struct json_t *shape, uint64_t begin, uint64_t end);

/* All that comes before the data, padded to a multiple of `alignment`. The caller frees it. */
struct iovec safetensors_head(struct json_t *header, size_t alignment);

#endif
