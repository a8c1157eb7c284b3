#include "worker/state/frozen.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#ifdef HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

/* Each copy from a GPU costs a wait. */
#define STAGING (4 * MIB)

bool state_set_frozen_apart(struct state *state, bool wanted)
{
    uint64_t size = 0;
    EACH (entry, &state->tree, entries)
        size += entry->may_be_frozen ? entry_size(entry) : 0;
    wanted &= size >= (state->least_frozen == 0 ? MIB : state->least_frozen);
    EACH (entry, &state->tree, entries)
        entry->frozen = wanted && entry->may_be_frozen && entry_size(entry) > 0;
    return wanted;
}

static bool hash_tensor(const struct state *state, uint32_t id, XXH3_state_t *hash,
                        uint8_t *staging)
{
    const struct entry *entry = &state->tree.entries[id];
    const uint64_t facts[] = {entry->dtype, entry->shape_count};
    char *path = tree_path(&state->tree, id);
    if (path == NULL)
        return false;
    XXH3_64bits_update(hash, path, strlen(path) + 1);
    free(path);
    XXH3_64bits_update(hash, facts, sizeof facts);
    XXH3_64bits_update(hash, entry->shape, entry->shape_count * sizeof *entry->shape);
    bool on_gpu = is_on_gpu(state->device, state->data[id]);
    for (uint64_t at = 0, size = entry_size(entry); at < size; at += STAGING) {
        const uint8_t *bytes = (const uint8_t *)state->data[id] + at;
        if (on_gpu)
            state->device->copy(state->device, staging, bytes, min_u64(STAGING, size - at));
        XXH3_64bits_update(hash, on_gpu ? staging : bytes, min_u64(STAGING, size - at));
    }
    return true;
}

uint64_t state_frozen_digest(const struct state *state)
{
    XXH3_state_t *hash = XXH3_createState();
    uint8_t *staging = state->device == NULL ? NULL : malloc(STAGING);
    bool ok = hash != NULL && (staging != NULL || state->device == NULL) &&
              XXH3_64bits_reset(hash) == XXH_OK;
    bool has_any = false;
    for (uint32_t id = 1; ok && id < state->tree.entries_count; id++) {
        has_any |= state->tree.entries[id].frozen;
        ok = !state->tree.entries[id].frozen || hash_tensor(state, id, hash, staging);
    }
    /* 0 and NEVER have meanings of their own. */
    uint64_t digest = ok && has_any ? 1 + XXH3_64bits_digest(hash) % (NEVER - 1) : 0;
    free(staging);
    XXH3_freeState(hash);
    return digest;
}
