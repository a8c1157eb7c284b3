#include "worker/api/text_set.h"

#include <search.h>
#include <string.h>

static int compare(const void *one, const void *other)
{
    return strcmp(one, other);
}

bool text_set_has(const struct text_set *set, const char *text)
{
    return tfind(text, &set->root, compare) != NULL;
}

bool text_set_add(struct text_set *set, const char *text)
{
    return tsearch(text, &set->root, compare) != NULL;
}

static void leave_to_owner(void *text)
{
    (void)text;
}

void text_set_clear(struct text_set *set)
{
    tdestroy(set->root, leave_to_owner);
    set->root = NULL;
}
