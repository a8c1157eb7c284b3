#include "checkpoint/store/single_share.h"

#include "common/util/xalloc.h"

bool single_share_write(struct disk *disk, const char *storage_folder, struct share_id id,
                        const struct snapshot *snapshot, struct share_file *file,
                        struct error *error)
{
    struct path folder = save_path(storage_folder, id.save);
    return disk->make_folder(disk, folder.text, error) &&
           share_write(disk, folder.text, id, snapshot, file, error);
}

bool single_share_read(struct disk *disk, const char *storage_folder,
                       const struct stored_copy *share, struct pool *pool, struct span *out,
                       struct error *error)
{
    struct path folder = save_path(storage_folder, share->id.save);
    struct arena *arena = or_abort(arena_new());
    struct manifest manifest;
    bool ok = manifest_read(disk, folder.text, &manifest, arena, error) == COPY_DURABLE &&
              ((share_id_is_valid(share->id) && manifest.shares_count == share->id.shares &&
                files_equal(manifest_file(&manifest.shares[share->id.share]), share->file)) ||
               FAIL(error, "%s/" MANIFEST_FILE " is that of another checkpoint", folder.text)) &&
              share_read(disk, folder.text, share,
                         (struct snapshot){manifest.state, .flat_size = manifest.flat_size}, pool,
                         out, error) == COPY_DURABLE;
    arena_free(arena);
    return ok;
}
