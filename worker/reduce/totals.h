/* totals.h: reads segments out of a step's result. */
#ifndef PACE_WORKER_REDUCE_TOTALS_H
#define PACE_WORKER_REDUCE_TOTALS_H

#include "worker/reduce/contribution.h"

/* A step's sum. All zero for a discarded step. The spans hold references. */
struct totals {
    struct span data, rows;
    struct span footer; /* Always on the host. */
    /* If `data` is on a GPU, the host may have its last bytes, and reads those without a wait. */
    struct span on_host;
};

/* Fetches the footer of totals on a GPU, together with the small integer segments before it. */
bool totals_download(const struct layout *layout, struct totals *totals, struct pool *pool,
                     struct error *error);

/* Or takes the footer, and for totals on a GPU those segments, from the same result on the host. */
void totals_use_host_copy(const struct layout *layout, struct totals *totals, struct span result);
void totals_drop(struct totals *totals);

/* Whether an untrusted list has only rows that the layout has. */
bool rows_fit(const struct layout *layout, struct span rows);

double totals_footer(struct totals totals, size_t entry);

static inline bool totals_have(struct totals totals, uint32_t segment)
{
    return totals_footer(totals, FOOTER_SEGMENTS + segment) > 0;
}

/* Reads those of the dense segments that were touched, and leaves the others alone. */
void totals_read_table(const struct layout *layout, struct totals totals, struct tensors tensors);

/* Returns whether the segment was touched. Only a dense one can be read into a GPU. */
bool totals_read(const struct layout *layout, struct totals totals, uint32_t segment, void *data);

/* Returns the number of touched rows. */
size_t totals_read_rows(const struct layout *layout, struct totals totals, uint32_t segment,
                        size_t capacity, uint64_t *rows, void *data);

#endif
