/* text_set.h: a set of borrowed strings. A zeroed set is empty. */
#ifndef PACE_WORKER_API_TEXT_SET_H
#define PACE_WORKER_API_TEXT_SET_H

#include <stdbool.h>

struct text_set {
    void *root;
};

bool text_set_has(const struct text_set *set, const char *text);
bool text_set_add(struct text_set *set, const char *text); /* False if memory ran out. */
void text_set_clear(struct text_set *set);

#endif
