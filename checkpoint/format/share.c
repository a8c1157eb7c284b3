/* A share is a safetensors file whose data is one range of the state's flat buffer. Its bytes
 * follow from the tree and the range alone, so any snapshot of it gives the same file. The header
 * is for other programs: Paceline trusts only the manifest, and merely hashes the header. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#ifdef HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

#include "checkpoint/format/format.h"
#include "common/util/json.h"
#include "common/util/path.h"
#include "common/util/xalloc.h"

#define CHECK_PIECE (16 * MIB)

json_t *safetensors_header_new(void)
{
    /* Some loaders refuse a file whose metadata does not name this format. */
    return or_abort(json_pack("{s:{s:s}}", "__metadata__", "format", "pt"));
}

json_t *safetensors_shape(const struct entry *entry)
{
    json_t *shape = or_abort(json_array());
    EACH (length, entry, shape)
        json_array_append_new(shape, json_integer((json_int_t)*length));
    if (dtype_stored(entry->dtype) != entry->dtype)
        json_array_append_new(shape, json_integer(2));
    return shape;
}

void safetensors_add(json_t *header, const char *name, enum dtype dtype, json_t *shape,
                     uint64_t begin, uint64_t end)
{
    json_object_set_new(
        header, name,
        or_abort(json_pack("{s:s, s:o, s:[I, I]}", "dtype", dtype_names[dtype_stored(dtype)],
                           "shape", shape, "data_offsets", (json_int_t)begin, (json_int_t)end)));
}

struct iovec safetensors_head(json_t *header, size_t alignment)
{
    char *text = json_into_text(header, JSON_COMPACT);
    size_t size = round_up(sizeof(uint64_t) + strlen(text), alignment);
    char *head = memset(or_abort(malloc(size)), ' ', size);
    memcpy(head, &(uint64_t){size - sizeof(uint64_t)}, sizeof(uint64_t));
    memcpy(head + sizeof(uint64_t), text, strnlen(text, size));
    free(text);
    return (struct iovec){head, size};
}

/* A tensor that the range cuts is stored flat, under its path and its range of elements. */
static void add_tensor(json_t *header, const struct snapshot *snapshot, uint32_t id)
{
    const struct entry *entry = &snapshot->tree.entries[id];
    uint64_t begin = max_u64(entry->offset, snapshot->begin);
    uint64_t end = min_u64(entry->offset + entry_size(entry), snapshot->end);
    if (begin >= end)
        return;
    size_t width = dtype_size(dtype_stored(entry->dtype));
    char *name = or_abort(tree_path(&snapshot->tree, id));
    struct entry flat = {.shape = &(uint64_t){(end - begin) / width}, .shape_count = 1};
    bool whole = end - begin == entry_size(entry);
    if (!whole)
        xreplace(&name, "%s[%" PRIu64 ":%" PRIu64 "]", name, (begin - entry->offset) / width,
                 (end - entry->offset) / width);
    safetensors_add(header, name, entry->dtype, safetensors_shape(whole ? entry : &flat),
                    begin - snapshot->begin, end - snapshot->begin);
    free(name);
}

static struct iovec make_head(const struct snapshot *snapshot)
{
    json_t *header = safetensors_header_new();
    for (uint32_t entry = 1; entry < snapshot->tree.entries_count; entry++)
        add_tensor(header, snapshot, entry);
    return safetensors_head(header, share_alignment(snapshot->bytes.size));
}

static XXH3_state_t *begin_hash(void)
{
    XXH3_state_t *state = or_abort(XXH3_createState());
    XXH3_64bits_reset(state);
    return state;
}

static uint64_t end_hash(XXH3_state_t *state)
{
    uint64_t hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return hash;
}

static struct share_file measure(struct iovec head, struct span data)
{
    XXH3_state_t *state = begin_hash();
    XXH3_64bits_update(state, head.iov_base, head.iov_len);
    XXH3_64bits_update(state, span_bytes(data), data.size);
    return (struct share_file){head.iov_len + data.size, end_hash(state)};
}

struct share_file share_measure(const struct snapshot *snapshot)
{
    struct iovec head = make_head(snapshot);
    struct share_file file = measure(head, snapshot->bytes);
    file.frozen = snapshot->frozen;
    free(head.iov_base);
    return file;
}

bool share_write(struct disk *disk, const char *folder, struct share_id id,
                 const struct snapshot *snapshot, struct share_file *file, struct error *error)
{
    const struct iovec parts[] = {make_head(snapshot),
                                  {span_bytes(snapshot->bytes), snapshot->bytes.size}};
    struct path path = share_path(folder, id, snapshot->frozen);
    char *name = strrchr(path.text, '/');
    *name++ = '\0';
    bool ok = (parts[0].iov_len <= MAX_HEADER ||
               FAIL(error, "the state has too many tensors for a share")) &&
              disk_replace(disk, path.text, name, parts, COUNT_OF(parts), error);
    /* Hashing comes last, so that it does not compete with workers that are still copying. */
    if (ok)
        *file = measure(parts[0], snapshot->bytes);
    file->frozen = snapshot->frozen;
    free(parts[0].iov_base);
    return ok;
}

static struct path path_of(const char *folder, const struct stored_copy *share)
{
    return share_path(folder, share->id, share->file.frozen);
}

enum condition share_stat(struct disk *disk, const char *folder, const struct stored_copy *share,
                          struct error *error)
{
    struct path path = path_of(folder, share);
    uint64_t size;
    if (!disk->size(disk, path.text, &size, error))
        return COPY_UNREADABLE;
    if (size == NEVER) {
        error_set(error, "%s is missing", path.text);
        return COPY_MISSING;
    }
    if (size == share->file.size)
        return COPY_DURABLE;
    error_set(error, "%s is damaged: it has %" PRIu64 " bytes, not %" PRIu64, path.text, size,
              share->file.size);
    return COPY_DAMAGED;
}

static enum condition compare_hash(const char *path, const struct stored_copy *share, uint64_t hash,
                                   struct error *error)
{
    if (hash == share->file.hash)
        return COPY_DURABLE;
    error_set(error, "%s is damaged: its checksum is wrong", path);
    return COPY_DAMAGED;
}

void share_checker_clear(struct share_checker *checker)
{
    XXH3_freeState(checker->hash);
    *checker = (struct share_checker){0};
}

enum condition share_check_part(struct disk *disk, const char *folder,
                                const struct stored_copy *share, struct share_checker *checker,
                                uint64_t most, struct error *error)
{
    struct path path = path_of(folder, share);
    enum condition condition = share_stat(disk, folder, share, error);
    if (condition != COPY_DURABLE || !files_equal(checker->file, share->file))
        share_checker_clear(checker);
    if (condition != COPY_DURABLE)
        return condition;
    if (checker->hash == NULL)
        *checker = (struct share_checker){share->file, 0, begin_hash()};
    uint64_t size = share->file.size;
    uint64_t end = checker->at + min_u64(most, size - checker->at);
    uint8_t *piece =
        or_abort(aligned_alloc(4 * KIB, round_up(min_u64(size + 1, CHECK_PIECE), 4 * KIB)));
    bool ok = true;
    while (ok && checker->at < end) {
        size_t length = min_u64(CHECK_PIECE, end - checker->at);
        if ((ok = disk->read(disk, path.text, checker->at, piece, length, error)))
            XXH3_64bits_update(checker->hash, piece, length);
        checker->at += length;
    }
    free(piece);
    if (ok && end < size)
        return COPY_DURABLE;
    uint64_t hash = XXH3_64bits_digest(checker->hash);
    share_checker_clear(checker);
    return ok ? compare_hash(path.text, share, hash, error) : COPY_UNREADABLE;
}

enum condition share_check(struct disk *disk, const char *folder, const struct stored_copy *share,
                           struct error *error)
{
    return share_check_part(disk, folder, share, &(struct share_checker){0}, NEVER, error);
}

enum condition share_read(struct disk *disk, const char *folder, const struct stored_copy *share,
                          struct snapshot state, struct pool *pool, struct span *out,
                          struct error *error)
{
    struct path path = path_of(folder, share);
    snapshot_choose_share(&state, share->id.share, share->id.shares);
    state.frozen = share->file.frozen;
    /* Nothing is allocated for a size that the file does not have. */
    enum condition condition = share_stat(disk, folder, share, error);
    if (condition != COPY_DURABLE)
        return condition;
    struct iovec head = {.iov_len = share->file.size - (state.end - state.begin)};
    if (head.iov_len > MAX_HEADER + sizeof(uint64_t))
        return compare_hash(path.text, share, ~share->file.hash, error);
    if (!snapshot_create(&state, pool, out, error)) {
        error_set(error, "cannot read %s: %s", path.text, error->text);
        return COPY_UNREADABLE;
    }
    head.iov_base = xcalloc(head.iov_len, 1);
    condition = COPY_UNREADABLE;
    if (disk->read(disk, path.text, 0, head.iov_base, head.iov_len, error) &&
        disk->read(disk, path.text, head.iov_len, span_bytes(state.bytes), state.bytes.size, error))
        condition = compare_hash(path.text, share, measure(head, state.bytes).hash, error);
    free(head.iov_base);
    if (condition != COPY_DURABLE)
        span_drop(out);
    return condition;
}
