#include "worker/state/state.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/tensor/kernels.h"
#include "worker/state/frozen.h"

void state_clear(struct state *state)
{
    free(state->tree.entries);
    free(state->data);
    free(state->by_key);
    free(state->by_data);
    arena_free(state->arena);
    *state = (struct state){.device = state->device, .least_frozen = state->least_frozen};
}

static bool has_key(const struct entry *entry, uint32_t parent, const struct entry *like)
{
    return entry->parent == parent && entry->indexed == like->indexed &&
           (like->indexed ? entry->index == like->index : strcmp(entry->key, like->key) == 0);
}

static bool same_tensor_type(const struct entry *a, const struct entry *b)
{
    return a->dtype == b->dtype && shapes_equal(a->shape, a->shape_count, b->shape, b->shape_count);
}

/* The tables are at most half full, so each search ends soon: at the id, or at a free place. */
static size_t places_of(const struct state *state)
{
    return 2 * (size_t)state->capacity;
}

static uint32_t *place_by_key(const struct state *state, uint32_t parent, const struct entry *like)
{
    uint64_t at = like->indexed ? XXH3_64bits_withSeed(&like->index, sizeof like->index, parent)
                                : XXH3_64bits_withSeed(like->key, strlen(like->key), parent);
    for (;; at++) {
        uint32_t *place = &state->by_key[at % places_of(state)];
        if (*place == 0 || has_key(&state->tree.entries[*place], parent, like))
            return place;
    }
}

static uint32_t *place_by_data(const struct state *state, const struct entry *like,
                               const void *data)
{
    /* A shape that is too long has not been refused yet, and must not be read. */
    size_t shape_size =
        like->shape_count > MAX_DIMENSIONS ? 0 : like->shape_count * sizeof *like->shape;
    for (uint64_t at = XXH3_64bits_withSeed(like->shape, shape_size, (uintptr_t)data);; at++) {
        uint32_t *place = &state->by_data[at % places_of(state)];
        if (*place == 0 ||
            (state->data[*place] == data && same_tensor_type(&state->tree.entries[*place], like)))
            return place;
    }
}

static void index_entry(struct state *state, uint32_t id)
{
    const struct entry *entry = &state->tree.entries[id];
    *place_by_key(state, entry->parent, entry) = id;
    if (entry->kind == ENTRY_TENSOR && state_find_twin(state, entry, state->data[id]) == 0)
        *place_by_data(state, entry, state->data[id]) = id;
}

static bool grow(struct state *state)
{
    uint32_t capacity = state->capacity == 0 ? 16 : 2 * state->capacity;
    struct entry *entries =
        capacity == 0 ? NULL : reallocarray(state->tree.entries, capacity, sizeof *entries);
    if (entries == NULL)
        return false;
    state->tree.entries = entries;
    void **data = reallocarray(state->data, capacity, sizeof *data);
    if (data == NULL)
        return false;
    state->data = data;
    uint32_t *by_key = calloc(2 * (size_t)capacity, sizeof *by_key);
    uint32_t *by_data = calloc(2 * (size_t)capacity, sizeof *by_data);
    if (by_key == NULL || by_data == NULL) {
        free(by_key);
        free(by_data);
        return false;
    }
    free(state->by_key);
    free(state->by_data);
    state->by_key = by_key;
    state->by_data = by_data;
    state->capacity = capacity;
    for (uint32_t id = 1; id < state->tree.entries_count; id++)
        index_entry(state, id);
    return true;
}

/* Makes room for one more entry, after the root. */
static bool reserve(struct state *state)
{
    if (state->arena == NULL && (state->arena = arena_new()) == NULL)
        return false;
    if (state->tree.entries_count + 2 > state->capacity && !grow(state))
        return false;
    if (state->tree.entries_count == 0) {
        state->tree.entries[0] = (struct entry){.kind = ENTRY_DICT, .key = "", .text = ""};
        state->data[state->tree.entries_count++] = NULL;
    }
    return true;
}

uint32_t state_find(const struct state *state, uint32_t parent, const struct entry *like)
{
    return state->capacity == 0 ? 0 : *place_by_key(state, parent, like);
}

uint32_t state_find_twin(const struct state *state, const struct entry *like, const void *data)
{
    return state->capacity == 0 || data == NULL ? 0 : *place_by_data(state, like, data);
}

static bool check_new(struct state *state, uint32_t id, const void *data, struct error *error)
{
    const struct entry *entry = &state->tree.entries[id];
    bool scalar = entry->kind >= ENTRY_BOOL && entry->kind <= ENTRY_FLOAT;
    if (!tree_check_entry(&state->tree, id, error))
        return false;
    if (data == NULL && (scalar || entry_size(entry) > 0))
        return FAIL(error, "its data is NULL");
    return state_find(state, entry->parent, entry) == 0 ||
           FAIL(error, "its parent already has that key");
}

uint32_t state_add(struct state *state, const struct entry *entry, void *data, struct error *error)
{
    struct tree one = {(struct entry[]){*entry}, 1};
    if (entry->shape_count > MAX_DIMENSIONS || (entry->shape_count > 0 && entry->shape == NULL)) {
        error_set(error, "its shape is NULL or has over %d dimensions", MAX_DIMENSIONS);
        return 0;
    }
    if (!reserve(state) || !schema_own(&tree_schema, &one, state->arena)) {
        error_set(error, "out of memory");
        return 0;
    }
    uint32_t id = state->tree.entries_count;
    state->tree.entries[id] = one.entries[0];
    state->data[id] = data;
    if (!check_new(state, id, data, error))
        return 0;
    index_entry(state, id);
    return state->tree.entries_count++;
}

/* No search for an earlier entry passes the last one's places, so those can simply be emptied. */
void state_remove_last(struct state *state)
{
    uint32_t id = --state->tree.entries_count;
    const struct entry *entry = &state->tree.entries[id];
    *place_by_key(state, entry->parent, entry) = 0;
    uint32_t *place = place_by_data(state, entry, state->data[id]);
    if (*place == id)
        *place = 0;
}

/* The part of a tensor that lies in a share. */
struct overlap {
    uint64_t in_tensor, in_share, size;
};

static struct overlap overlap_of(const struct entry *tensor, const struct snapshot *share)
{
    uint64_t begin = max_u64(tensor->offset, share->begin);
    uint64_t end = min_u64(tensor->offset + entry_size(tensor), share->begin + share->bytes.size);
    if (begin >= end)
        return (struct overlap){0};
    return (struct overlap){begin - tensor->offset, begin - share->begin, end - begin};
}

bool state_refresh(struct state *state, uint64_t *flat_size, struct error *error)
{
    if (!reserve(state))
        return FAIL(error, "out of memory while describing the state");
    for (uint32_t id = 1; id < state->tree.entries_count; id++) {
        struct entry *entry = &state->tree.entries[id];
        if (entry->kind == ENTRY_BOOL)
            entry->integer = *(const bool *)state->data[id];
        if (entry->kind == ENTRY_INT)
            entry->integer = *(const int64_t *)state->data[id];
        if (entry->kind == ENTRY_FLOAT)
            entry->real = *(const double *)state->data[id];
    }
    *flat_size = tree_lay_out(&state->tree);
    return *flat_size != NEVER ||
           FAIL(error, "the state's tensors are too large together; check their shapes");
}

struct state_size state_measure(struct state *state)
{
    uint64_t size = tree_lay_out(&state->tree);
    if (size == NEVER)
        return (struct state_size){0};
    return (struct state_size){snapshot_size(&(struct snapshot){state->tree}),
                               tree_frozen_begin(&state->tree, size)};
}

bool state_begin_snapshot(struct state *state, uint32_t share, uint32_t shares, uint64_t has_frozen,
                          struct pool *pool, struct snapshot *snapshot, struct span *whole,
                          struct error *error)
{
    *snapshot = (struct snapshot){0};
    if (!state_refresh(state, &snapshot->flat_size, error))
        return false;
    snapshot->tree = state->tree;
    snapshot_choose_share(snapshot, share, shares);
    if (snapshot->end > tree_frozen_begin(&state->tree, snapshot->flat_size)) {
        if ((snapshot->frozen = state_frozen_digest(state)) == 0)
            return FAIL(error, "out of memory while hashing the frozen tensors");
        snapshot->omits_frozen = snapshot->frozen == has_frozen;
    }
    return snapshot_create(snapshot, pool, whole, error);
}

void state_fill_snapshot(const struct state *state, const struct snapshot *snapshot)
{
    for (uint32_t id = 1; id < state->tree.entries_count; id++) {
        struct overlap part = overlap_of(&state->tree.entries[id], snapshot);
        if (part.size > 0)
            copy_anywhere(state->device, span_bytes(snapshot->bytes) + part.in_share,
                          (const uint8_t *)state->data[id] + part.in_tensor, part.size,
                          snapshot->bytes.size >= STREAM_FROM);
    }
}

void incoming_clear(struct incoming *incoming)
{
    while (incoming->shares_count > 0)
        span_drop(&incoming->shares[--incoming->shares_count].bytes);
    arena_free(incoming->arena);
    incoming->arena = NULL;
}

bool incoming_add(struct incoming *incoming, struct span whole, bool last, struct error *error)
{
    struct snapshot share;
    uint32_t count = incoming->shares_count;
    if (incoming->arena == NULL && (incoming->arena = arena_new()) == NULL)
        return FAIL(error, "out of memory while loading a state");
    if (!snapshot_open(whole, &share, incoming->arena, error))
        return false;
    if (count == MAX_SHARES || share.begin != (count == 0 ? 0 : incoming->shares[count - 1].end) ||
        (count > 0 &&
         (share.flat_size != incoming->shares[0].flat_size ||
          tree_layout_digest(&share.tree) != tree_layout_digest(&incoming->shares[0].tree))) ||
        (last && share.end != share.flat_size) || (share.omits_frozen && (count > 0 || !last)))
        return FAIL(error, "the shares of a state do not fit together");
    share.bytes = span_ref(share.bytes);
    incoming->shares[incoming->shares_count++] = share;
    return true;
}

bool incoming_lacks(struct incoming *incoming, uint32_t id)
{
    const struct entry *entries = incoming_tree(incoming)->entries;
    return incoming_omits(incoming) != 0 &&
           entries[entries[id].kind == ENTRY_ALIAS ? entries[id].target : id].frozen;
}

void incoming_read(struct incoming *incoming, uint32_t id, void *data, struct device *device)
{
    const struct entry *entries = incoming_tree(incoming)->entries;
    const struct entry *tensor =
        &entries[entries[id].kind == ENTRY_ALIAS ? entries[id].target : id];
    for (uint32_t i = 0; i < incoming->shares_count; i++) {
        struct overlap part = overlap_of(tensor, &incoming->shares[i]);
        if (part.size > 0)
            copy_anywhere(device, (uint8_t *)data + part.in_tensor,
                          span_bytes(incoming->shares[i].bytes) + part.in_share, part.size,
                          incoming->shares[i].flat_size >= STREAM_FROM);
    }
}

static bool name_difference(const struct tree *tree, uint32_t id, struct error *error)
{
    char *path = tree_path(tree, id);
    error_set(error, "%s %s", path == NULL ? "an entry" : path, error->text);
    free(path);
    return false;
}

static bool entries_match(const struct entry *own, const struct entry *theirs, struct error *error)
{
    if (own->kind != theirs->kind)
        return FAIL(error, "is of the kind '%s' here, but '%s' in the job's state",
                    entry_kind_names[own->kind], entry_kind_names[theirs->kind]);
    return same_tensor_type(own, theirs) ||
           FAIL(error, "has the shape %s here, but %s in the job's state",
                shape_describe(own->dtype, own->shape, own->shape_count).text,
                shape_describe(theirs->dtype, theirs->shape, theirs->shape_count).text);
}

/* Finds this worker's entry for each incoming one. */
static bool match(const struct state *state, const struct tree *theirs, uint32_t *own_ids,
                  bool *matched, struct error *error)
{
    for (uint32_t id = 1; id < theirs->entries_count; id++) {
        const struct entry *entry = &theirs->entries[id];
        own_ids[id] = state_find(state, own_ids[entry->parent], entry);
        if (own_ids[id] == 0)
            error_set(error, "is in the job's state, but not in this worker's");
        if (own_ids[id] == 0 || !entries_match(&state->tree.entries[own_ids[id]], entry, error))
            return name_difference(theirs, id, error);
        matched[own_ids[id]] = true;
    }
    for (uint32_t id = 1; id < state->tree.entries_count; id++) {
        if (!matched[id]) {
            error_set(error, "is in this worker's state, but not in the job's");
            return name_difference(&state->tree, id, error);
        }
    }
    return true;
}

bool state_load(struct state *state, struct incoming *incoming, struct error *error)
{
    const struct tree *theirs = incoming_tree(incoming);
    uint32_t *own_ids = calloc(theirs->entries_count, sizeof *own_ids);
    bool *matched = calloc(state->tree.entries_count + 1, sizeof *matched);
    bool ok = own_ids != NULL && matched != NULL ? match(state, theirs, own_ids, matched, error)
                                                 : FAIL(error, "out of memory while loading");
    for (uint32_t id = 1; ok && id < theirs->entries_count; id++) {
        const struct entry *entry = &theirs->entries[id];
        void *data = state->data[own_ids[id]];
        if (entry->kind == ENTRY_BOOL)
            *(bool *)data = entry->integer != 0;
        if (entry->kind == ENTRY_INT)
            *(int64_t *)data = entry->integer;
        if (entry->kind == ENTRY_FLOAT)
            *(double *)data = entry->real;
        if (entry->kind == ENTRY_TENSOR)
            incoming_read(incoming, id, data, state->device);
    }
    free(own_ids);
    free(matched);
    return ok;
}
