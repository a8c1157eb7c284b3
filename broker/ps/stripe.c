#include "broker/ps/stripe.h"

#include <string.h>

static int64_t *count_of(const struct striping *striping, uint8_t *bytes, uint32_t segment)
{
    return (int64_t *)(bytes + striping->counts) + segment;
}

static void run_rule(const struct rule *rule, uint8_t *bytes, struct stripe_run run,
                     const uint8_t *gradient)
{
    rule_run(rule,
             (struct update_arrays){
                 bytes + run.values, {bytes + run.moments[0], bytes + run.moments[1]}, gradient},
             run.count);
}

void stripe_update(const struct striping *striping, uint32_t stripe, uint8_t *bytes,
                   const struct update *update, const uint8_t *gradient)
{
    for (uint32_t i = 0; i < update->actions_count; i++) {
        if (update->actions[i] == ACTION_NONE)
            continue;
        int64_t *count = count_of(striping, bytes, i);
        *count += *count < INT64_MAX;
        if (striping->spec->segments[i].role == ROLE_SPARSE_GRADIENT)
            continue;
        struct stripe_run run = striping_run(striping, i, stripe);
        if (run.count == 0)
            continue;
        struct rule rule = update_rule(update, striping->spec, i, *count);
        run_rule(&rule, bytes, run, gradient + run.values);
    }
}

/* A stripe may have come from a peer, so the indices in its list of changed rows are checked before
 * use. */
static uint32_t checked_index(const struct striping *striping, uint32_t link)
{
    return link < striping->row_versions_count ? link : 0;
}

static void mark_changed(const struct striping *striping, struct version_of_row *row_versions,
                         uint32_t row, uint64_t number)
{
    struct version_of_row *row_version = &row_versions[row];
    if (row_version->changed != 0) {
        row_versions[checked_index(striping, row_version->newer)].older = row_version->older;
        row_versions[checked_index(striping, row_version->older)].newer = row_version->newer;
    }
    *row_version = (struct version_of_row){number, .older = row_versions[0].older};
    row_versions[checked_index(striping, row_version->older)].newer = row;
    row_versions[0].older = row;
}

static void prefetch_row(const struct striping *striping, uint8_t *const stripes[STRIPES],
                         const struct row *row)
{
    const uint8_t *bytes = stripes[row->index % STRIPES];
    if (bytes == NULL || !striping_has_row(striping, row))
        return;
    struct stripe_run run = striping_run(striping, row->segment, row->index);
    row_prefetch(bytes + run.values, row->size);
    for (uint32_t i = 0; i < striping->spec->segments[row->segment].moments; i++)
        row_prefetch(bytes + run.moments[i], row->size);
    __builtin_prefetch((const struct version_of_row *)(bytes + striping->row_versions) +
                       striping->spots[row->segment].first_row_version + row->index / STRIPES);
}

void stripes_update_rows(const struct striping *striping, uint8_t *const stripes[STRIPES],
                         const struct update *update, struct span rows, uint64_t number)
{
    struct rule rule = {0};
    uint32_t ruled = UINT32_MAX;
    struct row_reader ahead = rows_read_ahead(rows);
    for (struct row_reader reader = rows_read(rows); rows_next(&reader);) {
        if (rows_next(&ahead))
            prefetch_row(striping, stripes, &ahead.row);
        uint32_t segment = reader.row.segment;
        uint8_t *bytes = stripes[reader.row.index % STRIPES];
        if (bytes == NULL || !striping_has_row(striping, &reader.row) ||
            update->actions[segment] == ACTION_NONE)
            continue;
        if (segment != ruled)
            rule =
                update_rule(update, striping->spec, segment, *count_of(striping, bytes, segment));
        ruled = segment;
        run_rule(&rule, bytes, striping_run(striping, segment, reader.row.index), reader.values);
        mark_changed(
            striping, (struct version_of_row *)(bytes + striping->row_versions),
            (uint32_t)(striping->spots[segment].first_row_version + reader.row.index / STRIPES),
            number);
    }
}

/* Returns the segment to which an index of the row versions belongs. */
static uint32_t segment_at(const struct striping *striping, uint32_t row_version)
{
    uint32_t low = 0;
    for (uint32_t high = striping->spec->segments_count; high - low > 1;) {
        uint32_t middle = low + (high - low) / 2;
        *(striping->spots[middle].first_row_version <= row_version ? &low : &high) = middle;
    }
    return low;
}

size_t stripe_changes(const struct striping *striping, uint32_t stripe, const uint8_t *bytes,
                      uint64_t since, uint8_t *out)
{
    const struct version_of_row *row_versions =
        (const struct version_of_row *)(bytes + striping->row_versions);
    size_t size = 0;
    uint32_t at = checked_index(striping, row_versions[0].older);
    for (uint64_t left = striping->row_versions_count;
         left > 0 && at != 0 && row_versions[at].changed > since;
         left--, at = checked_index(striping, row_versions[at].older)) {
        uint32_t segment = segment_at(striping, at);
        const struct spot *spot = &striping->spots[segment];
        uint64_t place = at - spot->first_row_version;
        struct row row = {place * STRIPES + stripe, segment,
                          dtype_wide(striping->spec->segments[segment].dtype), spot->row_size};
        const uint8_t *values = bytes + spot->values + place * row.size;
        if (out != NULL) {
            memcpy(out + size, &row, sizeof row);
            memcpy(out + size + sizeof row, values, row.size);
        } else {
            row_prefetch(values, row.size);
        }
        size += sizeof row + row.size;
    }
    return size;
}
