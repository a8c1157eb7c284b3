#include "common/tensor/snapshot.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/util/codec.h"
#include "common/util/text.h"

const char *const entry_kind_names[] = {"dict",  "list", "tuple",  "none",  "bool", "int",
                                        "float", "text", "tensor", "alias", NULL};

#define SELF struct entry
SCHEMA(entry, ENUM(kind, entry_kind_names, "kind"), PLAIN(parent, "parent"),
       PLAIN(indexed, "indexed"), PLAIN(key, "key"), PLAIN(index, "index"),
       PLAIN(integer, "integer"), PLAIN(real, "real"), PLAIN(text, "text"),
       ENUM(dtype, dtype_names, "dtype"), LIST(shape, u64, "shape"), PLAIN(offset, "offset"),
       PLAIN(target, "target"));
#undef SELF
#define SELF struct tree
SCHEMA(tree, LIST(entries, entry, "entries"));
#undef SELF
#define SELF struct snapshot
SCHEMA(snapshot, STRUCT(tree, tree), PLAIN(begin), PLAIN(end));
#undef SELF

uint64_t entry_size(const struct entry *entry)
{
    uint64_t elements = 0;
    if (entry->kind == ENTRY_TENSOR)
        shape_elements(entry->shape, entry->shape_count, &elements);
    return elements * dtype_size(entry->dtype);
}

static bool is_alias_of(const struct entry *alias, const struct entry *target)
{
    return target->kind == ENTRY_TENSOR && target->dtype == alias->dtype &&
           shapes_equal(alias->shape, alias->shape_count, target->shape, target->shape_count);
}

bool tree_check_entry(const struct tree *tree, uint32_t id, struct error *error)
{
    const struct entry *entry = &tree->entries[id];
    uint64_t elements;
    if (entry->kind > ENTRY_ALIAS || entry->dtype >= DTYPE_COUNT)
        return FAIL(error, "its kind or element type is unknown");
    if (entry->parent >= id || !entry_is_container(&tree->entries[entry->parent]))
        return FAIL(error, "its parent is not an earlier dict, list or tuple");
    if (!entry->indexed && tree->entries[entry->parent].kind != ENTRY_DICT)
        return FAIL(error, "an item of a list or tuple has an index, not a key");
    if (!text_is_utf8(entry->key) || !text_is_utf8(entry->text))
        return FAIL(error, "its key or text is not UTF-8");
    if (!shape_elements(entry->shape, entry->shape_count, &elements))
        return FAIL(error, "it is too large or has over %d dimensions", MAX_DIMENSIONS);
    if (entry->kind == ENTRY_ALIAS &&
        (entry->target >= id || !is_alias_of(entry, &tree->entries[entry->target])))
        return FAIL(error, "it is not an alias of an earlier tensor of the same shape");
    unsigned depth = 0;
    for (uint32_t at = id; at != 0; at = tree->entries[at].parent)
        if (++depth > MAX_TREE_DEPTH)
            return FAIL(error, "it is nested over %d deep", MAX_TREE_DEPTH);
    return true;
}

/* `moved` is set if a tensor had another offset. */
static uint64_t lay_out(struct tree *tree, bool *moved)
{
    uint64_t size = 0;
    for (size_t width = 8; width > 0; width /= 2) {
        EACH (entry, tree, entries) {
            if (entry->kind != ENTRY_TENSOR || dtype_size(dtype_stored(entry->dtype)) != width)
                continue;
            *moved |= entry->offset != size;
            entry->offset = size;
            size += entry_size(entry);
            if (size > MAX_BYTES)
                return NEVER;
        }
    }
    return size;
}

uint64_t tree_lay_out(struct tree *tree)
{
    bool moved = false;
    return lay_out(tree, &moved);
}

bool tree_check(struct tree *tree, uint64_t *flat_size, struct error *error)
{
    if (tree->entries_count == 0 || tree->entries[0].kind != ENTRY_DICT)
        return FAIL(error, "the state has no root");
    for (uint32_t id = 1; id < tree->entries_count; id++)
        if (!tree_check_entry(tree, id, error))
            return FAIL(error, "entry %u of the state is wrong: %s", id, error->text);
    bool moved = false;
    *flat_size = lay_out(tree, &moved);
    return (*flat_size != NEVER && !moved) ||
           FAIL(error, "the state's tensors are too large, or do not lie end to end");
}

uint64_t tree_layout_digest(const struct tree *tree)
{
    uint64_t digest = 0;
    EACH (entry, tree, entries) {
        if (entry->kind != ENTRY_TENSOR)
            continue;
        uint64_t facts[] = {entry->offset, entry_size(entry), entry->dtype, (uint64_t)entry->index};
        digest = XXH3_64bits_withSeed(facts, sizeof facts, digest);
        digest = XXH3_64bits_withSeed(entry->key, strlen(entry->key), digest);
    }
    return digest;
}

static void print_key(FILE *out, const char *key)
{
    /* Text must differ from an index, and from the name that safetensors reserves. */
    bool ambiguous = key[strspn(key, "-0123456789")] == '\0' || strcmp(key, "__metadata__") == 0;
    for (const char *at = key; *at != '\0'; at++) {
        if (strchr("%/[", *at) != NULL || (ambiguous && at == key))
            fprintf(out, "%%%02X", (unsigned)*at);
        else
            fputc(*at, out);
    }
}

static void print_path(FILE *out, const struct tree *tree, uint32_t id)
{
    const struct entry *entry = &tree->entries[id];
    if (entry->parent != 0) {
        print_path(out, tree, entry->parent);
        fputc('/', out);
    }
    if (entry->indexed)
        fprintf(out, "%" PRId64, entry->index);
    else
        print_key(out, entry->key);
}

char *tree_path(const struct tree *tree, uint32_t id)
{
    char *path = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&path, &length);
    if (out == NULL)
        return NULL;
    print_path(out, tree, id);
    if (fclose(out) == 0)
        return path;
    free(path);
    return NULL;
}

uint64_t share_begin(uint64_t flat_size, uint32_t share, uint32_t shares)
{
    return share >= shares ? flat_size : flat_size * share / shares / 8 * 8;
}

static size_t padded(size_t head_size, const struct snapshot *snapshot)
{
    return round_up(head_size, share_alignment(snapshot->end - snapshot->begin));
}

size_t snapshot_size(const struct snapshot *snapshot)
{
    struct bytes head = {0};
    bool ok = codec_write(&snapshot_schema, snapshot, &head);
    free(head.data);
    return ok ? padded(head.size, snapshot) + (snapshot->end - snapshot->begin) : 0;
}

bool snapshot_create(struct snapshot *snapshot, struct pool *pool, struct span *whole,
                     struct error *error)
{
    struct bytes head = {0};
    size_t size = snapshot->end - snapshot->begin;
    bool ok = codec_write(&snapshot_schema, snapshot, &head) ||
              FAIL(error, "out of memory while describing the state");
    size_t start = padded(head.size, snapshot);
    ok = ok && pool_take(pool, start + size, whole, error);
    if (ok) {
        memset(span_bytes(*whole), 0, start);
        memcpy(span_bytes(*whole), head.data, head.size);
        snapshot->bytes = span_slice(*whole, start, size);
    }
    free(head.data);
    return ok;
}

bool snapshot_open(struct span whole, struct snapshot *snapshot, struct arena *arena,
                   struct error *error)
{
    size_t start = 0;
    *snapshot = (struct snapshot){0};
    if (!codec_read(&snapshot_schema, span_bytes(whole), whole.size, &start, snapshot, arena,
                    error) ||
        !tree_check(&snapshot->tree, &snapshot->flat_size, error))
        return false;
    start = padded(start, snapshot);
    if (snapshot->begin > snapshot->end || snapshot->end > snapshot->flat_size ||
        start + (snapshot->end - snapshot->begin) != whole.size)
        return FAIL(error, "a copy of the state does not have the size that it states");
    snapshot->bytes = span_slice(whole, start, whole.size - start);
    return true;
}
