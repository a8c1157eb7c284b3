/* Each cue's data is the next share of a state, which is then loaded. */
#include <stdlib.h>

#include "tests/fuzz/scene.h"
#include "tests/fuzz/specimen.h"

/* As a program with manual state does, which takes whatever comes. */
static void read_by_hand(struct incoming *incoming)
{
    const struct tree *tree = incoming_tree(incoming);
    tree_layout_digest(tree);
    for (uint32_t id = 1; id < tree->entries_count; id++) {
        const struct entry *entry = &tree->entries[id];
        free(tree_path(tree, id));
        if (entry->kind < ENTRY_TENSOR)
            continue;
        void *values = xcalloc(
            entry_size(entry->kind == ENTRY_ALIAS ? &tree->entries[entry->target] : entry), 1);
        incoming_read(incoming, id, values, NULL);
        free(values);
    }
}

static void play(const struct scene *scene)
{
    struct incoming incoming = {0};
    struct state state = {0};
    struct error error;
    bool ok = scene->cues_count > 0;
    for (uint32_t i = 0; ok && i < scene->cues_count; i++) {
        struct span share = bulk_span(&scene->cues[i].data);
        ok = incoming_add(&incoming, share, i + 1 == scene->cues_count, &error);
        span_drop(&share);
    }
    if (ok) {
        read_by_hand(&incoming);
        specimen_state(&state);
        state_load(&state, &incoming, &error);
    }
    state_clear(&state);
    incoming_clear(&incoming);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}
