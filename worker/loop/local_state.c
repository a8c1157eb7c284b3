/* The entries that local steps add to a state. Each is left out while it has nothing to say. */
#include <stdlib.h>
#include <string.h>

#include "worker/loop/local.h"

#define MOMENTUM "(outer momentum)"
#define SHARED "(shared values)"
#define OWED "(owed passes)"
#define DELAYED "(owed passes are delayed)"

enum { WORDS_IN_PASS = sizeof(struct owed_pass) / sizeof(uint64_t) };

static bool add(struct loop *loop, struct state *state, const char *key, enum dtype dtype,
                uint64_t count, void *data)
{
    struct entry entry = {ENTRY_TENSOR,   .key = key,      .text = "",
                          .dtype = dtype, .shape = &count, .shape_count = 1};
    return count == 0 || state_add(state, &entry, data, &loop->error) != 0;
}

static bool add_entries(struct loop *loop, struct state *state, bool with_shared)
{
    struct outer *outer = &loop->local.outer;
    struct owed *owed = &loop->owed;
    bool has_momentum = false;
    for (uint64_t i = 0; i < outer->weights && !has_momentum; i++)
        has_momentum = outer->momentum[i] != 0;
    return add(loop, state, MOMENTUM, DTYPE_F32, has_momentum ? outer->weights : 0,
               outer->momentum) &&
           add(loop, state, SHARED, DTYPE_U8, with_shared ? outer->size : 0, outer->shared) &&
           add(loop, state, OWED, DTYPE_U64, (uint64_t)owed->passes_count * WORDS_IN_PASS,
               owed->passes) &&
           add(loop, state, DELAYED, DTYPE_BOOL, owed->passes_count > 0 && owed->is_delayed,
               &owed->is_delayed);
}

/* A program may have changed its weights since the merge, as by clipping them. */
bool local_put_in(struct loop *loop, struct state *state)
{
    return add_entries(loop, state,
                       loop->local.has_shared && outer_differs(&loop->local.outer, false));
}

bool local_describe_shared(struct loop *loop, struct state *state)
{
    return add_entries(loop, state, true);
}

/* If the incoming state's last entry has this key, takes it out and gives its size. */
static bool find_last(struct loop *loop, const char *key, uint64_t *size)
{
    struct tree *tree = incoming_tree(&loop->incoming);
    const struct entry *last = &tree->entries[tree->entries_count - 1];
    bool is_there = last->kind == ENTRY_TENSOR && last->parent == 0 && strcmp(last->key, key) == 0;
    *size = is_there ? entry_size(last) : 0;
    return is_there;
}

/* Reads the last entry if it has this key and size, and drops it if it has the key. */
static bool take_last(struct loop *loop, const char *key, uint64_t wanted, void *data)
{
    struct tree *tree = incoming_tree(&loop->incoming);
    uint64_t size;
    if (!find_last(loop, key, &size))
        return false;
    if (size == wanted && size > 0)
        incoming_read(&loop->incoming, tree->entries_count - 1, data, NULL);
    tree->entries_count--;
    return size == wanted;
}

static bool take_owed(struct loop *loop)
{
    struct owed *owed = &loop->owed;
    uint64_t size;
    owed->is_delayed = take_last(loop, DELAYED, 1, &(uint8_t){0});
    if (!find_last(loop, OWED, &size))
        return true;
    if (loop->spec->async)
        return FAIL(&loop->error,
                    "the checkpoint has samples that local steps had yet to make up for, which "
                    "async mode cannot do; first resume it for one step without --mode async");
    uint64_t count = min_u64(size / sizeof *owed->passes, INT32_MAX);
    if ((owed->passes = calloc(count + 1, sizeof *owed->passes)) == NULL)
        return FAIL(&loop->error, "out of memory while loading a state");
    owed->passes_count = (uint32_t)count;
    if (!take_last(loop, OWED, count * sizeof *owed->passes, owed->passes))
        return FAIL(&loop->error, "the state's list of owed passes is damaged; resume from an "
                                  "older checkpoint with --resume-from");
    return owed_fit(owed, loop->spec, &loop->error);
}

void local_begin_anew(struct loop *loop)
{
    struct outer *outer = &loop->local.outer;
    owed_clear(&loop->owed);
    loop->local.has_shared = false;
    if (outer->weights > 0)
        memset(outer->momentum, 0, outer->weights * sizeof *outer->momentum);
}

bool local_take_out(struct loop *loop)
{
    struct outer *outer = &loop->local.outer;
    local_begin_anew(loop);
    if (!take_owed(loop))
        return false;
    loop->local.has_shared = take_last(loop, SHARED, outer->size, outer->shared);
    take_last(loop, MOMENTUM, outer->weights * sizeof *outer->momentum, outer->momentum);
    return true;
}
