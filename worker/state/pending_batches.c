#include "worker/state/pending_batches.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The key of the root's last entry. Its text is the pending batches' numbers in rising order, with
 * a space after each. */
#define KEY "(unfinished batches)"

enum { MOST_DIGITS = 20 };

struct pending_batches pending_batches_after(const struct pending_batches *pending, uint64_t step)
{
    uint64_t left = pending->next - min_u64(pending->next, step);
    if (left == 0 || left > pending->batches_count)
        return (struct pending_batches){step};
    return (struct pending_batches){
        pending->next, pending->batches + (pending->batches_count - left), (uint32_t)left};
}

uint64_t pending_batches_batch(const struct pending_batches *pending, uint64_t step)
{
    struct pending_batches left = pending_batches_after(pending, step);
    return left.batches_count == 0 ? step : left.batches[0];
}

bool pending_batches_take_out(struct tree *tree, uint64_t step, struct pending_batches *pending,
                              struct error *error)
{
    const struct entry *last = &tree->entries[tree->entries_count - 1];
    *pending = (struct pending_batches){step};
    if (last->kind != ENTRY_TEXT || last->parent != 0 || strcmp(last->key, KEY) != 0)
        return true;
    tree->entries_count--;
    if ((pending->batches = calloc(strlen(last->text) + 1, sizeof *pending->batches)) == NULL)
        return FAIL(error, "out of memory while loading a state");
    const char *at = last->text;
    for (char *end; *at != '\0'; at = end + 1) {
        pending->batches[pending->batches_count++] = strtoull(at, &end, 10);
        if (end == at || *end != ' ')
            break;
    }
    pending->next += pending->batches_count;
    return (*at == '\0' && pending_batches_fit(pending, step)) ||
           FAIL(error, "the state's list of unfinished batches is damaged; resume from another "
                       "checkpoint");
}

bool pending_batches_put_in(struct pending_batches pending, struct state *state,
                            struct error *error)
{
    char *text = malloc((size_t)pending.batches_count * (MOST_DIGITS + 1) + 1);
    size_t length = 0;
    if (text == NULL)
        return FAIL(error, "out of memory while describing the state");
    EACH (batch, &pending, batches)
        length += (size_t)snprintf(text + length, MOST_DIGITS + 2, "%" PRIu64 " ", *batch);
    bool added =
        state_add(state, &(struct entry){ENTRY_TEXT, .key = KEY, .text = text}, NULL, error) != 0;
    free(text);
    return added;
}
