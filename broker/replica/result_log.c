#include "broker/replica/result_log.h"

#include <stdlib.h>
#include <utlist.h>

#include "common/util/assert.h"
#include "common/util/xalloc.h"

struct budget {
    uint32_t always, at_most; /* Counts of results. */
    uint64_t bytes;
};

#define USUAL_BYTES (64 * MIB)

enum { USUAL_RESULTS = 4, MOST_RESULTS = 256 };

static int by_step(const struct logged_result *a, const struct logged_result *b)
{
    return a->result.version.step < b->result.version.step ? -1 : 1;
}

void result_log_add(struct result_log *log, struct result result, struct span data,
                    struct span rows)
{
    if (result_log_find(log, result.version.step) != NULL)
        return;
    struct logged_result *entry = xcalloc(1, sizeof *entry);
    *entry =
        (struct logged_result){.result = result, .data = span_ref(data), .rows = span_ref(rows)};
    DL_INSERT_INORDER(log->entries, entry, by_step);
    log->count++;
    log->bytes += data.size + rows.size;
}

const struct logged_result *result_log_find(const struct result_log *log, uint64_t step)
{
    struct logged_result *entry;
    DL_FOREACH (log->entries, entry)
        if (entry->result.parent.step < step && step <= entry->result.version.step)
            break;
    return entry;
}

static void drop(struct result_log *log, struct logged_result *entry)
{
    DL_DELETE(log->entries, entry);
    ASSERT(log->count > 0 && log->bytes >= entry->data.size + entry->rows.size);
    log->count--;
    log->bytes -= entry->data.size + entry->rows.size;
    span_drop(&entry->data);
    span_drop(&entry->rows);
    free(entry);
}

uint64_t result_log_first_gap(const struct result_log *log, uint64_t after, uint64_t last)
{
    const struct logged_result *entry;
    uint64_t next = after + 1;
    DL_FOREACH (log->entries, entry)
        if (entry->result.parent.step + 1 == next)
            next = entry->result.version.step + 1;
    return next <= last ? next : 0;
}

static uint64_t usual_bytes(const struct result_log *log)
{
    return log->usual_bytes == 0 ? USUAL_BYTES : log->usual_bytes;
}

static struct budget budget_while_wanted(const struct result_log *log)
{
    return (struct budget){USUAL_RESULTS, MOST_RESULTS, 4 * usual_bytes(log)};
}

uint64_t result_log_capacity(const struct result_log *log)
{
    struct budget budget = budget_while_wanted(log);
    uint64_t fitting = log->bytes == 0 ? NEVER : budget.bytes * log->count / log->bytes;
    return max_u64(budget.always, min_u64(budget.at_most, fitting));
}

void result_log_trim(struct result_log *log, uint64_t wanted_after, enum log_readers readers)
{
    /* A holder that has contributed to a result has applied the one before, so one is enough for
     * holders. A joining node needs a whole state once it has missed more than the log keeps. */
    const struct budget usual = {readers == LOG_HOLDERS ? 1 : 2,
                                 readers == LOG_JOINERS ? MOST_RESULTS : USUAL_RESULTS,
                                 usual_bytes(log)};
    const struct budget while_wanted = budget_while_wanted(log);
    while (log->entries != NULL) {
        const struct budget *budget =
            log->entries->result.version.step > wanted_after ? &while_wanted : &usual;
        if (log->count <= budget->always ||
            (log->count <= budget->at_most && log->bytes <= budget->bytes))
            return;
        drop(log, log->entries);
    }
}

void result_log_purge(struct result_log *log, const struct lineage *lineage)
{
    struct logged_result *entry;
    struct logged_result *following;
    DL_FOREACH_SAFE (log->entries, entry, following)
        if (!lineage_contains(lineage, entry->result.version))
            drop(log, entry);
}

void result_log_clear(struct result_log *log)
{
    result_log_purge(log, &(struct lineage){0});
}

bool result_log_is_short(const struct result_log *log, uint64_t size)
{
    return 2 * size > usual_bytes(log);
}

void result_log_drop_up_to(struct result_log *log, uint64_t step)
{
    while (log->entries != NULL && log->entries->result.version.step <= step)
        drop(log, log->entries);
}
