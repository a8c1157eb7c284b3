/* A gradient's segment is usually named as its weight is, in the state or under "model". For one
 * that is not, each of the model's float tensors with as many elements counts. */
#include "worker/state/weights.h"

#include <stdio.h>
#include <string.h>

static uint32_t child(const struct state *state, uint32_t parent, const char *key)
{
    return state_find(state, parent, &(struct entry){.key = key});
}

static uint32_t descend(const struct state *state, uint32_t from, const char *path)
{
    char keys[MAX_SEGMENT_NAME + 1];
    uint32_t id = child(state, from, path);
    if (id != 0)
        return id;
    snprintf(keys, sizeof keys, "%s", path);
    for (char *rest = keys; rest != NULL; from = id)
        if ((id = child(state, from, strsep(&rest, "/"))) == 0)
            return 0;
    return id;
}

static uint64_t elements_of(const uint64_t *shape, uint32_t dimensions)
{
    uint64_t elements = 0;
    shape_elements(shape, dimensions, &elements);
    return elements;
}

static int by_value(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static bool is_float_tensor(const struct entry *entry)
{
    return entry->kind == ENTRY_TENSOR && dtype_is_float(dtype_real(entry->dtype));
}

static void match_by_size(const struct state *state, uint64_t *sizes, size_t count, bool *flags)
{
    const struct entry *entries = state->tree.entries;
    uint32_t model = child(state, 0, "model");
    uint32_t outside = child(state, 0, "parameters");
    qsort(sizes, count, sizeof *sizes, by_value);
    for (uint32_t id = 1; id < state->tree.entries_count; id++) {
        uint32_t top = id;
        while (entries[top].parent != 0)
            top = entries[top].parent;
        uint64_t size = elements_of(entries[id].shape, entries[id].shape_count);
        /* The Python package puts weights from outside the model under "parameters", and names all
         * the others. */
        bool in_place = outside != 0 ? top == outside : model == 0 || top == model;
        flags[id] |= in_place && is_float_tensor(&entries[id]) &&
                     bsearch(&size, sizes, count, sizeof size, by_value) != NULL;
    }
}

bool *weights_find(const struct state *state, const struct spec *spec)
{
    const struct entry *entries = state->tree.entries;
    bool *flags = calloc(state->tree.entries_count + 1, sizeof *flags);
    uint64_t *sizes = calloc(spec->segments_count + 1, sizeof *sizes);
    size_t unnamed = 0;
    if (flags == NULL || sizes == NULL || state->tree.entries_count <= 1) {
        free(sizes);
        return flags;
    }
    uint32_t model = child(state, 0, "model");
    EACH (segment, spec, segments) {
        uint32_t id = model == 0 ? 0 : descend(state, model, segment->name);
        id = id != 0 ? id : descend(state, 0, segment->name);
        id = entries[id].kind == ENTRY_ALIAS ? entries[id].target : id;
        if (segment_is_gradient(segment) && is_float_tensor(&entries[id]))
            flags[id] = true;
        else if (segment_is_gradient(segment))
            sizes[unnamed++] = elements_of(segment->shape, segment->shape_count);
    }
    if (unnamed > 0)
        match_by_size(state, sizes, unnamed, flags);
    free(sizes);
    return flags;
}
