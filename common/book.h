/* book.h: keeping a struct book. For daemons. A zeroed one is empty. */
#ifndef PACE_BOOK_H
#define PACE_BOOK_H

#include "common/async.h"

/* Both replace what `to` holds with a copy of its own. */
void arrears_assign(struct arrears *to, const struct arrears *from);
void book_assign(struct book *to, const struct book *from);
void book_clear(struct book *book);

/* Whether the batch is not committed, and the book has room for those that it would pass. */
bool book_may_commit(const struct book *book, uint64_t batch);
void book_commit(struct book *book, struct commit commit, uint32_t plan);

/* NULL unless that is its worker's last commit. */
const struct commit *book_winner(const struct book *book, struct attempt attempt);

/* The stripes that a frozen server can bring to the book's state, which must stand. */
uint64_t book_reached_by(const struct book *book, const struct server_report *server,
                         const struct lineage *lineage);

/* The highest age that the bucket counts. */
static inline uint64_t age_bucket_limit(uint32_t bucket)
{
    return bucket == 0 ? 0 : (uint64_t)1 << (bucket - 1);
}

#endif
