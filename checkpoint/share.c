/* A share is a safetensors file whose data is one range of the state's image, as it lies. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "checkpoint/format.h"
#include "common/folder.h"
#include "common/json.h"
#include "common/must.h"

/* The safetensors format's own limit. */
enum { MAX_HEADER = 100000000 };

/* A tensor that the range cuts is stored flat, under its path and its range of elements. */
static void add_tensor(json_t *header, const struct snapshot *snapshot, uint32_t id)
{
    const struct entry *entry = &snapshot->tree.entries[id];
    uint64_t begin = max_u64(entry->offset, snapshot->begin);
    uint64_t end = min_u64(entry->offset + entry_size(entry), snapshot->end);
    if (begin >= end)
        return;
    size_t width = dtype_size(entry->dtype);
    char *name = must(tree_path(&snapshot->tree, id));
    json_t *shape = must(json_array());
    if (end - begin == entry_size(entry)) {
        EACH (length, entry, shape)
            json_array_append_new(shape, json_integer((json_int_t)*length));
    } else {
        json_array_append_new(shape, json_integer((json_int_t)((end - begin) / width)));
        must_replace(&name, "%s[%" PRIu64 ":%" PRIu64 "]", name, (begin - entry->offset) / width,
                     (end - entry->offset) / width);
    }
    json_object_set_new(
        header, name,
        must(json_pack("{s:s, s:o, s:[I, I]}", "dtype", dtype_names[entry->dtype], "shape", shape,
                       "data_offsets", (json_int_t)(begin - snapshot->begin),
                       (json_int_t)(end - snapshot->begin))));
    free(name);
}

static uint64_t hash_parts(const struct iovec *parts, size_t count)
{
    XXH3_state_t *state = must(XXH3_createState());
    XXH3_64bits_reset(state);
    for (size_t i = 0; i < count; i++)
        XXH3_64bits_update(state, parts[i].iov_base, parts[i].iov_len);
    uint64_t hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return hash;
}

bool share_write(struct disk *disk, const char *folder, struct share_id id,
                 const struct snapshot *snapshot, struct share_file *file, struct error *error)
{
    /* Some loaders refuse a file whose metadata does not name this format. */
    json_t *header = must(json_pack("{s:{s:s}}", "__metadata__", "format", "pt"));
    for (uint32_t entry = 1; entry < snapshot->tree.entries_count; entry++)
        add_tensor(header, snapshot, entry);
    char *text = json_into_text(header, JSON_COMPACT);
    uint64_t length = round_up(strlen(text), 8);
    must_replace(&text, "%-*s", (int)length, text);
    const struct iovec parts[] = {{&length, sizeof length},
                                  {text, length},
                                  {span_bytes(snapshot->bytes), snapshot->bytes.size}};
    *file = (struct share_file){sizeof length + length + snapshot->bytes.size,
                                hash_parts(parts, COUNT_OF(parts))};
    bool ok = (length <= MAX_HEADER || FAIL(error, "the state has too many tensors for a share")) &&
              disk_publish(disk, folder, share_file_name(id.share, id.shares).text, parts,
                           COUNT_OF(parts), error);
    free(text);
    return ok;
}

enum reading share_read(struct disk *disk, const char *folder, const struct manifest *manifest,
                        uint32_t share, struct pool *pool, struct span *out, struct error *error)
{
    const struct manifest_share *about = &manifest->shares[share];
    struct path path = path_format("%s/%s", folder, about->file);
    struct snapshot snapshot = {.tree = manifest->state, .begin = about->begin, .end = about->end};
    uint64_t head_size = about->size - (about->end - about->begin);
    uint64_t size;
    if (!disk->size(disk, path.text, &size, error))
        return READ_FAILED;
    if (size != about->size || head_size > MAX_HEADER + sizeof size) {
        error_set(error, "%s is damaged: it has %" PRIu64 " bytes, not %" PRIu64, path.text, size,
                  about->size);
        return READ_DAMAGED;
    }
    if (!snapshot_create(&snapshot, pool, out, error))
        return READ_FAILED;
    const struct iovec parts[] = {{must_alloc(head_size, 1), head_size},
                                  {span_bytes(snapshot.bytes), snapshot.bytes.size}};
    enum reading reading = READ_FAILED;
    if (disk->read(disk, path.text, 0, parts[0].iov_base, head_size, error) &&
        disk->read(disk, path.text, head_size, parts[1].iov_base, parts[1].iov_len, error))
        reading = hash_parts(parts, COUNT_OF(parts)) == about->hash ? READ_SOUND : READ_DAMAGED;
    if (reading == READ_DAMAGED)
        error_set(error, "%s is damaged: its checksum is wrong", path.text);
    free(parts[0].iov_base);
    if (reading != READ_SOUND)
        span_drop(out);
    return reading;
}
