/* differences.h: comparing two descriptions, and saying how they differ. */
#ifndef PACE_COORD_JOB_DIFFERENCES_H
#define PACE_COORD_JOB_DIFFERENCES_H

#include "common/proto/message.h"

/* A text that has room for a list of differences, and fits in an event. */
struct report {
    char text[3600];
};

/* Appends, and cuts off what does not fit. */
void report_add(struct report *report, const char *format, ...) PRINTF_LIKE(2, 3);

/* One name. A side that lacks it is NULL. */
struct difference {
    const struct setting *was, *now;
};

/* It borrows from the descriptions. The caller frees the items. */
struct differences {
    struct difference *items;
    uint32_t items_count;
};

/* Both descriptions have been checked. Arguments come first. */
struct differences differences_find(const struct description *was, const struct description *now);

/* Drops what a resume may change: the argument that asks for another length, the schedule with it,
 * and the argument that asks for another micro_batch. */
void differences_drop_allowed(struct differences *differences, const struct spec *was,
                              const struct spec *now);

/* Moves to `local` the arguments in which nodes may differ, such as a path, a device or a rank.
 * With `all`, that is every argument. */
void differences_split_local(struct differences *differences, bool all, struct differences *local);

/* Lists as many as fit in about `room` bytes, and counts the rest. `whose` is as in "the job's". */
void differences_list(const struct differences *differences, const char *whose, size_t room,
                      struct report *report);

/* `base`, in which each argument that varies in `marks` does so too.
 * It borrows the texts, and the caller frees the settings. */
struct description description_with_marks(const struct description *base,
                                          const struct description *marks);

#endif
