#include "worker/arrears.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The last entry of the root. Its text is their numbers in rising order, with a space after each.
 */
#define KEY "(unfinished batches)"

enum { MOST_DIGITS = 20 };

struct arrears arrears_after(const struct arrears *arrears, uint64_t step)
{
    uint64_t left = arrears->next - min_u64(arrears->next, step);
    if (left == 0 || left > arrears->batches_count)
        return (struct arrears){step};
    return (struct arrears){arrears->next, arrears->batches + (arrears->batches_count - left),
                            (uint32_t)left};
}

uint64_t arrears_batch(const struct arrears *arrears, uint64_t step)
{
    struct arrears left = arrears_after(arrears, step);
    return left.batches_count == 0 ? step : left.batches[0];
}

bool arrears_take_out(struct tree *tree, uint64_t step, struct arrears *arrears,
                      struct error *error)
{
    const struct entry *last = &tree->entries[tree->entries_count - 1];
    *arrears = (struct arrears){step};
    if (last->kind != ENTRY_TEXT || last->parent != 0 || strcmp(last->key, KEY) != 0)
        return true;
    tree->entries_count--;
    if ((arrears->batches = calloc(strlen(last->text) + 1, sizeof *arrears->batches)) == NULL)
        return FAIL(error, "out of memory while loading a state");
    const char *at = last->text;
    for (char *end; *at != '\0'; at = end + 1) {
        arrears->batches[arrears->batches_count++] = strtoull(at, &end, 10);
        if (end == at || *end != ' ')
            break;
    }
    arrears->next += arrears->batches_count;
    return (*at == '\0' && arrears_fit(arrears, step)) ||
           FAIL(error, "the state's list of unfinished batches is damaged; resume from another "
                       "checkpoint");
}

bool arrears_put_in(struct arrears arrears, struct state *state, struct error *error)
{
    char *text = malloc((size_t)arrears.batches_count * (MOST_DIGITS + 1) + 1);
    size_t length = 0;
    if (text == NULL)
        return FAIL(error, "out of memory while describing the state");
    EACH (batch, &arrears, batches)
        length += (size_t)snprintf(text + length, MOST_DIGITS + 2, "%" PRIu64 " ", *batch);
    bool added =
        state_add(state, &(struct entry){ENTRY_TEXT, .key = KEY, .text = text}, NULL, error) != 0;
    free(text);
    return added;
}
