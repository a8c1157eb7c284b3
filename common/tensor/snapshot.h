/* snapshot.h: a serialized copy of the training state, or of one share of it.
 *
 * A state is a tree and a flat buffer. The flat buffer is the tensors' bytes end to end, widest
 * element type first, so that any multiple of 8 falls between two elements. A share is the whole
 * tree and one range of the flat buffer. In memory it is:
 *
 *     a few numbers, the msgpack of `struct snapshot`, padding (see share_alignment), the bytes
 *
 * Frozen tensors come after all the others, and of several shares the last has just those. A
 * snapshot that has them also has their digest. For a receiver with the same digest it is cut short
 * before them, so that they are neither copied, sent nor written again. */
#ifndef PACE_COMMON_TENSOR_SNAPSHOT_H
#define PACE_COMMON_TENSOR_SNAPSHOT_H

#include "common/mem/pool.h"
#include "common/tensor/dtype.h"
#include "common/util/schema.h"

enum entry_kind {
    ENTRY_DICT,
    ENTRY_LIST,
    ENTRY_TUPLE,
    ENTRY_NONE,
    ENTRY_BOOL,
    ENTRY_INT,
    ENTRY_FLOAT,
    ENTRY_TEXT,
    ENTRY_TENSOR,
    ENTRY_ALIAS,
};

extern const char *const entry_kind_names[];

struct entry {
    enum entry_kind kind;
    uint32_t parent;
    bool indexed; /* Its key is `index`, not `key`. */
    const char *key;
    int64_t index;
    int64_t integer; /* Bool and int. */
    double real;
    const char *text;
    enum dtype dtype; /* Tensor and alias, as is the shape. */
    uint64_t *shape;
    uint32_t shape_count;
    uint64_t offset; /* A tensor's offset in the flat buffer. */
    uint32_t target; /* The earlier tensor that an alias stands for. */
    bool frozen;
    bool may_be_frozen; /* Not encoded: the program has said so; see state_set_frozen_apart(). */
    bool may_differ;    /* Not encoded: this text is left out of the fingerprint. */
};

/* Entry 0 is the root, a dict. Every other entry comes after its parent. */
struct tree {
    struct entry *entries;
    uint32_t entries_count;
};

struct snapshot {
    struct tree tree;
    uint64_t begin, end;
    uint64_t flat_size; /* Not encoded, like the rest. */
    struct span bytes;
    uint64_t frozen;   /* The digest of the frozen tensors in its range, or 0. */
    bool omits_frozen; /* `bytes` ends where they would begin. */
};

extern const struct schema tree_schema;

enum { MAX_TREE_DEPTH = 64 };

static inline bool entry_is_container(const struct entry *entry)
{
    return entry->kind <= ENTRY_TUPLE;
}

/* Bytes that the entry has in the flat buffer. */
uint64_t entry_size(const struct entry *entry);

/* Checks entry `id` against those before it. */
bool tree_check_entry(const struct tree *tree, uint32_t id, struct error *error);

/* Gives each tensor its offset. Returns the flat buffer's size, or NEVER if it is too large. */
uint64_t tree_lay_out(struct tree *tree);

/* Checks an untrusted tree, its offsets included. */
bool tree_check(struct tree *tree, uint64_t *flat_size, struct error *error);

/* Equal for trees whose flat buffers have the same layout. */
uint64_t tree_layout_digest(const struct tree *tree);

/* The keys from the root down, joined by '/' and escaped so that no two entries share a path.
 * The caller frees it. NULL without memory. */
char *tree_path(const struct tree *tree, uint32_t id);

/* Where the frozen tensors begin, in a tree that is laid out. Without any, it is `flat_size`. */
uint64_t tree_frozen_begin(const struct tree *tree, uint64_t flat_size);

static inline bool share_is_frozen(uint64_t frozen_begin, uint64_t flat_size, uint32_t share,
                                   uint32_t shares)
{
    return frozen_begin < flat_size && shares > 1 && share + 1 == shares;
}

/* Where share `share` of `shares` starts. Share `shares` starts at the end. */
uint64_t share_begin(uint64_t frozen_begin, uint64_t flat_size, uint32_t share, uint32_t shares);

/* Sets `begin` and `end` from the tree and `flat_size`. Returns whether it is the frozen share. */
bool snapshot_choose_share(struct snapshot *snapshot, uint32_t share, uint32_t shares);

/* Large shares start on a page, in memory and on disk, so that they can bypass the page cache. */
static inline size_t share_alignment(uint64_t size)
{
    return size >= MIB ? 4 * KIB : 8;
}

/* The size of the buffer that snapshot_create() would take. 0 without memory. */
size_t snapshot_size(const struct snapshot *snapshot);

/* Makes a buffer with the tree and range of `snapshot`, whose `bytes` are then to be filled. */
bool snapshot_create(struct snapshot *snapshot, struct pool *pool, struct span *whole,
                     struct error *error);

/* Reads an untrusted buffer. The tree is in `arena`, and `bytes` borrows from `whole`. */
bool snapshot_open(struct span whole, struct snapshot *snapshot, struct arena *arena,
                   struct error *error);

/* These take an untrusted buffer, or none, and read only its first bytes. The first gives `frozen`.
 */
uint64_t snapshot_frozen(struct span whole);

/* The part that a receiver needs, if it has the frozen tensors with that digest. It is empty if the
 * snapshot leaves out others. It holds no reference. */
struct span snapshot_for(struct span whole, uint64_t has_frozen);

#endif
