#include "common/book.h"

#include <stdlib.h>
#include <string.h>

#include "common/control.h"
#include "common/must.h"

/* Beyond this, a worker's last commit is forgotten, and may be reported to it as rejected. */
enum { MAX_WINNERS = 16384 };

void arrears_assign(struct arrears *to, const struct arrears *from)
{
    to->next = from->next;
    to->batches_count = 0;
    EACH (batch, from, batches)
        *APPEND(to, batches) = *batch;
}

void book_clear(struct book *book)
{
    free(book->arrears.batches);
    free(book->latest);
    free(book->winners);
    free(book->ages.counts);
    memset(book, 0, sizeof *book);
}

void book_assign(struct book *to, const struct book *from)
{
    book_clear(to);
    to->state = from->state;
    to->era = from->era;
    to->ages.total = from->ages.total;
    to->ages.most = from->ages.most;
    arrears_assign(&to->arrears, &from->arrears);
    EACH (commit, from, latest)
        *APPEND(to, latest) = *commit;
    EACH (commit, from, winners)
        *APPEND(to, winners) = *commit;
    EACH (count, &from->ages, counts)
        *APPEND(&to->ages, counts) = *count;
}

bool book_may_commit(const struct book *book, uint64_t batch)
{
    const struct arrears *arrears = &book->arrears;
    return batch < arrears->next
               ? arrears_include(arrears, batch)
               : batch - arrears->next + arrears->batches_count <= MAX_ARREARS && batch < MAX_BYTES;
}

static void settle(struct arrears *arrears, uint64_t batch)
{
    for (; arrears->next <= batch; arrears->next++)
        *APPEND(arrears, batches) = arrears->next;
    uint32_t kept = 0;
    EACH (owed, arrears, batches)
        if (*owed != batch)
            arrears->batches[kept++] = *owed;
    arrears->batches_count = kept;
}

static void crown(struct book *book, struct commit commit)
{
    struct attempt new = commit.attempt;
    EACH (winner, book, winners) {
        struct attempt old = winner->attempt;
        if (!same_folder(old.origin, new.origin) || old.worker != new.worker)
            continue;
        /* A dead worker's push can come after that of its successor. */
        if (old.origin != new.origin || old.ticket < new.ticket)
            *winner = commit;
        return;
    }
    if (book->winners_count < MAX_WINNERS)
        *APPEND(book, winners) = commit;
}

static void count_age(struct ages *ages, uint64_t age)
{
    uint32_t bucket = 0;
    while (bucket + 1 < AGE_BUCKETS && age > age_bucket_limit(bucket))
        bucket++;
    while (ages->counts_count <= bucket)
        *APPEND(ages, counts) = 0;
    ages->counts[bucket]++;
    ages->total += age;
    ages->most = max_u64(ages->most, age);
}

void book_commit(struct book *book, struct commit commit, uint32_t plan)
{
    book->state = (struct state_name){book->state.step + 1, plan};
    settle(&book->arrears, commit.batch);
    if (book->latest_count >= COMMIT_WINDOW)
        memmove(book->latest, book->latest + 1, --book->latest_count * sizeof *book->latest);
    *APPEND(book, latest) = commit;
    crown(book, commit);
    count_age(&book->ages, commit.age);
}

const struct commit *book_winner(const struct book *book, struct attempt attempt)
{
    EACH (winner, book, winners)
        if (attempts_equal(winner->attempt, attempt))
            return winner;
    return NULL;
}

static bool has_staged(const struct server_report *server, struct attempt attempt)
{
    EACH (staged, server, staged)
        if (attempts_equal(*staged, attempt))
            return true;
    return false;
}

uint64_t book_reached_by(const struct book *book, const struct server_report *server,
                         const struct lineage *lineage)
{
    struct state_name own = server->book.state;
    if (server->book.era != book->era || !lineage_holds(lineage, own) ||
        own.step > book->state.step || book->state.step - own.step > book->latest_count)
        return 0;
    uint64_t behind = book->state.step - own.step;
    for (uint64_t i = book->latest_count - behind; i < book->latest_count; i++)
        if (!has_staged(server, book->latest[i].attempt))
            return 0;
    return server->held & (behind == 0 ? ALL_STRIPES : server->assigned);
}
