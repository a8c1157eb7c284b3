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
       PLAIN(target, "target"), PLAIN(frozen, "frozen"));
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
    for (unsigned turn = 0; turn < 8; turn++) {
        size_t width = 8 >> turn % 4;
        EACH (entry, tree, entries) {
            if (entry->kind != ENTRY_TENSOR || dtype_size(dtype_stored(entry->dtype)) != width ||
                entry->frozen != (turn >= 4))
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
        digest = XXH3_64bits_withSeed(facts, sizeof facts, digest + entry->frozen);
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

uint64_t tree_frozen_begin(const struct tree *tree, uint64_t flat_size)
{
    uint64_t begin = flat_size;
    EACH (entry, tree, entries)
        if (entry->kind == ENTRY_TENSOR && entry->frozen)
            begin = min_u64(begin, entry->offset);
    return begin;
}

uint64_t share_begin(uint64_t frozen_begin, uint64_t flat_size, uint32_t share, uint32_t shares)
{
    if (shares == 0 || share >= shares)
        return flat_size;
    if (share_is_frozen(frozen_begin, flat_size, share, shares))
        return frozen_begin;
    uint32_t others = frozen_begin < flat_size && shares > 1 ? shares - 1 : shares;
    return frozen_begin * share / others / 8 * 8;
}

bool snapshot_choose_share(struct snapshot *snapshot, uint32_t share, uint32_t shares)
{
    uint64_t frozen_begin = tree_frozen_begin(&snapshot->tree, snapshot->flat_size);
    snapshot->begin = share_begin(frozen_begin, snapshot->flat_size, share, shares);
    snapshot->end = share_begin(frozen_begin, snapshot->flat_size, share + 1, shares);
    return share_is_frozen(frozen_begin, snapshot->flat_size, share, shares);
}

/* What a broker needs to know of a snapshot, without reading its tree. */
struct prefix {
    uint64_t frozen;
    uint64_t short_size, whole_size; /* Without and with the frozen tensors. */
};

static struct prefix measure(size_t head_size, const struct snapshot *snapshot, size_t *start)
{
    *start = round_up(sizeof(struct prefix) + head_size,
                      share_alignment(snapshot->end - snapshot->begin));
    uint64_t cut =
        snapshot->frozen == 0 ? snapshot->end : tree_frozen_begin(&snapshot->tree, snapshot->end);
    return (struct prefix){snapshot->frozen,
                           *start + max_u64(cut, snapshot->begin) - snapshot->begin,
                           *start + snapshot->end - snapshot->begin};
}

size_t snapshot_size(const struct snapshot *snapshot)
{
    struct bytes head = {0};
    size_t start;
    bool ok = codec_write(&snapshot_schema, snapshot, &head);
    free(head.data);
    return ok ? measure(head.size, snapshot, &start).whole_size : 0;
}

bool snapshot_create(struct snapshot *snapshot, struct pool *pool, struct span *whole,
                     struct error *error)
{
    struct bytes head = {0};
    size_t start;
    bool ok = codec_write(&snapshot_schema, snapshot, &head) ||
              FAIL(error, "out of memory while describing the state");
    struct prefix prefix = measure(head.size, snapshot, &start);
    size_t size = snapshot->omits_frozen ? prefix.short_size : prefix.whole_size;
    ok = ok && pool_take(pool, size, whole, error);
    if (ok) {
        memset(span_bytes(*whole), 0, start);
        memcpy(span_bytes(*whole), &prefix, sizeof prefix);
        memcpy(span_bytes(*whole) + sizeof prefix, head.data, head.size);
        snapshot->bytes = span_slice(*whole, start, size - start);
    }
    free(head.data);
    return ok;
}

static struct prefix prefix_of(struct span whole)
{
    struct prefix prefix = {0};
    if (whole.buffer != NULL && whole.size >= sizeof prefix)
        memcpy(&prefix, span_bytes(whole), sizeof prefix);
    return prefix;
}

bool snapshot_open(struct span whole, struct snapshot *snapshot, struct arena *arena,
                   struct error *error)
{
    struct prefix stated = prefix_of(whole);
    size_t start = sizeof stated;
    *snapshot = (struct snapshot){0};
    if (whole.size < start)
        return FAIL(error, "a copy of the state is too short");
    if (!codec_read(&snapshot_schema, span_bytes(whole), whole.size, &start, snapshot, arena,
                    error) ||
        !tree_check(&snapshot->tree, &snapshot->flat_size, error))
        return false;
    snapshot->frozen = stated.frozen;
    struct prefix right = measure(start - sizeof stated, snapshot, &start);
    if (snapshot->begin > snapshot->end || snapshot->end > snapshot->flat_size ||
        memcmp(&stated, &right, sizeof right) != 0 ||
        (whole.size != right.whole_size && whole.size != right.short_size))
        return FAIL(error, "a copy of the state does not have the size that it states");
    snapshot->omits_frozen = whole.size != right.whole_size;
    snapshot->bytes = span_slice(whole, start, whole.size - start);
    return true;
}

uint64_t snapshot_frozen(struct span whole)
{
    return prefix_of(whole).frozen;
}

struct span snapshot_for(struct span whole, uint64_t has_frozen)
{
    struct prefix prefix = prefix_of(whole);
    if (prefix.frozen == 0)
        return whole;
    if (prefix.frozen == has_frozen && prefix.short_size <= whole.size)
        return span_slice(whole, 0, prefix.short_size);
    return prefix.whole_size == whole.size ? whole : (struct span){0};
}
