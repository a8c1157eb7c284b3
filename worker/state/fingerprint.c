#include "worker/state/fingerprint.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>
#ifdef HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

#include "common/tensor/kernels.h"
#include "worker/state/weights.h"

/* Training pauses for a sampled check, so it reads only about this much, in blocks from every
 * tensor. */
#define SAMPLE_BYTES (16 * MIB)
#define BLOCK ((size_t)SCAN_PAGES * SCAN_PAGE)
/* Each copy from a GPU costs a wait. */
#define STAGING (4 * MIB)
/* The bits of 2^100. Up to there, the sum of a run cannot overflow. */
#define LARGEST_SAFE_PEAK 0x71800000U

enum {
    RUN = SCAN_PAGE / sizeof(float),
    /* Up to this many values each get a random factor of their own, finer than the kernel's. */
    FEW = 256,
    USUAL_FACTOR = 5,
};

/* The values of one tensor that are not finite. */
struct exemption {
    uint64_t path; /* The hash of the tensor's path. */
    uint64_t nans, infinities;
};

struct reader {
    const struct state *state;
    const struct snapshot *share;
    struct check *check;
    const struct kernels *kernels;
    const bool *weights;
    bool compares, needs_values, is_scalar;
    uint64_t stride;
    struct exemption found; /* In the tensor that is being read. */
    struct fingerprint_part *part, unused_part;
    uint32_t factors[RUN]; /* As gauge_fn takes them: plus or minus 1, 2, 4 or 8. */
    uint64_t keys[SCAN_PAGE / sizeof(uint64_t)];
    float floats[RUN];
    uint8_t *staging; /* NULL without a GPU. */
};

static uint64_t mix(uint64_t digest, uint64_t value)
{
    return XXH3_64bits_withSeed(&value, sizeof value, digest);
}

/* Between 0.5 and 1.5, with either sign. With signs alone, equal changes would often cancel. */
static double random_factor(uint64_t bits)
{
    double size = 0.5 + (double)(bits >> 11) * 0x1p-53;
    return (bits & 1) != 0 ? -size : size;
}

static void add_value(struct reader *reader, double value, double factor, double *squares)
{
    struct fingerprint_part *part = reader->part;
    if (!isfinite(value)) {
        part->discrete = mix(part->discrete, isnan(value) ? 0 : 1 + (value < 0));
        ++*(isnan(value) ? &reader->found.nans : &reader->found.infinities);
        return;
    }
    /* A step's count or a scale must not make the part's other values look small. */
    if (reader->is_scalar)
        value = asinh(value);
    part->projection += factor * value;
    *squares += value * value;
}

/* The kernel's factors repeat, so each run has another one of its own. `known` may be NULL. */
static void gauge_run(struct reader *reader, enum dtype dtype, const uint8_t *bytes, size_t count,
                      uint64_t seed, const struct gauge *known)
{
    struct fingerprint_part *part = reader->part;
    double *squares = dtype_size(dtype) == 2 ? &part->half_squares : &part->squares;
    if (dtype_size(dtype) == 2) {
        reader->kernels->widen[dtype](reader->floats, bytes, 1, count);
        bytes = (const uint8_t *)reader->floats;
    }
    struct gauge gauge = {.peak = UINT32_MAX};
    if (known != NULL)
        gauge = *known;
    else if (dtype != DTYPE_F64 && count > FEW)
        gauge = reader->kernels->gauge(bytes, reader->factors, count);
    if (gauge.peak <= LARGEST_SAFE_PEAK) {
        float peak;
        memcpy(&peak, &gauge.peak, sizeof peak);
        part->projection += random_factor(seed) * gauge.signed_sum / USUAL_FACTOR;
        *squares += (double)peak * gauge.absolute_sum;
        return;
    }
    for (size_t i = 0; i < count; i++) {
        union {
            float narrow;
            double wide;
        } value = {0};
        size_t width = dtype == DTYPE_F64 ? sizeof value.wide : sizeof value.narrow;
        memcpy(&value, bytes + i * width, width);
        add_value(reader, dtype == DTYPE_F64 ? value.wide : value.narrow,
                  random_factor(mix(seed, i)), squares);
    }
}

static const char *keep_path(const struct reader *reader, uint32_t id)
{
    char *path = tree_path(&reader->state->tree, id);
    const char *kept =
        path == NULL ? NULL
                     : arena_text(reader->check->arena, path, strnlen(path, MAX_SEGMENT_NAME));
    free(path);
    return kept == NULL ? "an entry" : kept;
}

/* Reports a weight with more values that are not finite than it began with. A sample has no more of
 * them than the whole tensor. */
static void check_weight_is_finite(struct reader *reader, uint32_t id)
{
    struct check *check = reader->check;
    struct exemption found = reader->found;
    if (found.nans + found.infinities == 0 || check->exemptions == NULL ||
        check->fingerprint.not_finite != NULL)
        return;
    const char *path = keep_path(reader, id);
    found.path = XXH3_64bits(path, strlen(path));
    if (check->exempts) {
        bytes_append(check->exemptions, &found, sizeof found);
        return;
    }
    const struct exemption *known = (const struct exemption *)check->exemptions->data;
    for (size_t i = 0; i < check->exemptions->size / sizeof *known; i++)
        if (known[i].path == found.path && found.nans <= known[i].nans &&
            found.infinities <= known[i].infinities)
            return;
    check->fingerprint.not_finite = path;
}

/* Has the scan copy the whole pages of a block that belong to the share, and copies the rest. */
static void plan_copy(const struct snapshot *share, uint64_t in_flat_buffer, size_t size,
                      struct scan *scan)
{
    uint64_t begin = max_u64(in_flat_buffer, share->begin);
    uint64_t end = min_u64(in_flat_buffer + size, share->end);
    if (begin >= end)
        return;
    uint8_t *to = span_bytes(share->bytes) + (begin - share->begin);
    const uint8_t *from = scan->in + (begin - in_flat_buffer);
    bool streams = share->bytes.size >= STREAM_FROM;
    size_t done = 0;
    if (streams && end - begin >= SCAN_PAGE) {
        size_t head = round_up((uintptr_t)to, STREAM_ALIGNMENT) - (uintptr_t)to;
        memcpy(to, from, head);
        scan->copy_to = to + head;
        scan->copy_from = from + head;
        scan->copied_pages = (end - begin - head) / SCAN_PAGE;
        done = head + scan->copied_pages * SCAN_PAGE;
    }
    copy_part(to + done, from + done, end - begin - done, streams);
}

static void read_block(struct reader *reader, uint32_t id, uint64_t at, const uint8_t *bytes,
                       size_t size, bool next_follows)
{
    const struct entry *entry = &reader->state->tree.entries[id];
    enum dtype dtype = dtype_real(entry->dtype);
    size_t width = dtype_size(dtype);
    bool is_float = dtype_is_float(dtype);
    bool needs_values = reader->weights[id] || (reader->needs_values && is_float);
    struct page_hash hashes[SCAN_PAGES];
    struct gauge gauges[SCAN_PAGES];
    struct scan scan = {bytes, size / SCAN_PAGE, next_follows, reader->keys,
                        needs_values && dtype == DTYPE_F32 ? reader->factors : NULL};
    if (reader->share != NULL)
        plan_copy(reader->share, entry->offset + at, size, &scan);
    reader->kernels->scan(&scan, hashes, gauges);
    for (size_t run = 0; needs_values && run < size; run += RUN * width) {
        bool known = scan.factors != NULL && run / SCAN_PAGE < scan.pages;
        gauge_run(reader, dtype, bytes + run, min_u64(RUN, (size - run) / width), mix(id, at + run),
                  known ? &gauges[run / SCAN_PAGE] : NULL);
    }
    if (!reader->compares)
        return;
    uint64_t digest = XXH3_64bits_withSeed(bytes + scan.pages * SCAN_PAGE, size % SCAN_PAGE,
                                           XXH3_64bits(hashes, scan.pages * sizeof *hashes));
    reader->part->digest = mix(reader->part->digest, digest);
    if (!is_float)
        reader->part->discrete = mix(reader->part->discrete, digest);
}

static void read_tensor(struct reader *reader, uint32_t id)
{
    const struct state *state = reader->state;
    const struct entry *entry = &state->tree.entries[id];
    const struct snapshot *share = reader->share;
    uint64_t size = entry_size(entry);
    uint64_t rotation = reader->check->fingerprint.order.state.step / CHECK_EVERY;
    uint64_t first = size <= BLOCK ? 0 : (rotation + id) % reader->stride * BLOCK;
    bool in_share =
        share != NULL && entry->offset < share->end && entry->offset + size > share->begin;
    if (size == 0 || !(reader->compares || reader->weights[id] || in_share))
        return;
    bool on_gpu = is_on_gpu(state->device, state->data[id]);
    uint64_t staged_from = 0;
    uint64_t staged_to = 0;
    for (uint64_t at = first; at < size; at += reader->stride * BLOCK) {
        const uint8_t *bytes = (const uint8_t *)state->data[id] + at;
        if (on_gpu && at >= staged_to) {
            staged_from = at;
            staged_to = min_u64(size, at + (reader->stride == 1 ? STAGING : BLOCK));
            state->device->copy(state->device, reader->staging, bytes, staged_to - at);
        }
        if (on_gpu)
            bytes = reader->staging + (at - staged_from);
        read_block(reader, id, at, bytes, min_u64(BLOCK, size - at),
                   !on_gpu && reader->stride == 1 && at + 2 * BLOCK <= size);
    }
}

/* Hashes everything about an entry except a tensor's values. */
static void read_description(struct reader *reader, uint32_t id)
{
    const struct entry *entry = &reader->state->tree.entries[id];
    struct fingerprint_part *part = reader->part;
    const uint64_t facts[] = {
        entry->kind,  entry->parent, (uint64_t)entry->index, (uint64_t)entry->integer,
        entry->dtype, entry->target, entry->may_be_frozen};
    uint64_t digest = XXH3_64bits(facts, sizeof facts);
    digest = XXH3_64bits_withSeed(entry->shape, entry->shape_count * sizeof *entry->shape, digest);
    digest = XXH3_64bits_withSeed(entry->key, strlen(entry->key), digest);
    if (!entry->may_differ)
        digest = XXH3_64bits_withSeed(entry->text, strlen(entry->text), digest);
    part->discrete = mix(part->discrete, digest);
    part->digest =
        XXH3_64bits_withSeed(&entry->real, sizeof entry->real, mix(part->digest, digest));
    if (entry->kind == ENTRY_FLOAT)
        add_value(reader, entry->real, random_factor(digest), &part->squares);
}

static bool begins_part(const struct reader *reader, uint32_t id)
{
    const struct fingerprint *fingerprint = &reader->check->fingerprint;
    const struct fingerprint_part *part = reader->part;
    struct range focus = fingerprint->order.focus;
    bool in_focus = id >= focus.begin && id < focus.end;
    uint64_t length = in_focus ? divide_up(range_length(focus), FOCUS_PARTS)
                               : divide_up(reader->state->tree.entries_count, USUAL_PARTS);
    return fingerprint->parts_count == 0 ||
           (part->leaves > 0 && fingerprint->parts_count < MAX_PARTS &&
            (id - part->entries.begin >= length || id == focus.begin || id == focus.end));
}

static void read_entry(struct reader *reader, uint32_t id)
{
    struct fingerprint *fingerprint = &reader->check->fingerprint;
    const struct entry *entry = &reader->state->tree.entries[id];
    if (entry->kind == ENTRY_TEXT && entry->parent == 0 &&
        (strcmp(entry->key, FROZEN_KEY) == 0 || strcmp(entry->key, MODES_KEY) == 0)) {
        *(strcmp(entry->key, FROZEN_KEY) == 0 ? &fingerprint->frozen : &fingerprint->modes) =
            XXH3_64bits(entry->text, strlen(entry->text));
        return;
    }
    reader->is_scalar =
        entry->kind != ENTRY_TENSOR || entry_size(entry) == dtype_size(entry->dtype);
    reader->found = (struct exemption){0};
    if (reader->compares) {
        if (begins_part(reader, id))
            *(reader->part = &fingerprint->parts[fingerprint->parts_count++]) =
                (struct fingerprint_part){"the state", {id}};
        reader->part->entries.end = id + 1;
        if (!entry_is_container(entry) && reader->part->leaves++ == 0)
            reader->part->name = keep_path(reader, id);
        read_description(reader, id);
    }
    if (entry->kind == ENTRY_TENSOR)
        read_tensor(reader, id);
    if (reader->weights[id])
        check_weight_is_finite(reader, id);
}

static void read_state(struct reader *reader, uint64_t flat_size)
{
    struct fingerprint *fingerprint = &reader->check->fingerprint;
    const struct check_order *order = &fingerprint->order;
    reader->kernels = kernels_best();
    reader->compares = order->kind != CHECK_WEIGHTS && !order->alone;
    reader->needs_values = reader->compares && !order->exact;
    reader->stride =
        order->kind == CHECK_SAMPLE ? max_u64(1, divide_up(flat_size, SAMPLE_BYTES)) : 1;
    reader->part = &reader->unused_part;
    for (uint32_t i = 0; i < RUN; i += 16) {
        uint64_t bits = mix(0, i);
        for (uint32_t k = 0; k < 16; k++, bits >>= 3)
            reader->factors[i + k] = (uint32_t)(bits & 4) << 29 | (uint32_t)(bits & 3) << 23;
    }
    for (uint32_t i = 0; i < COUNT_OF(reader->keys); i++)
        reader->keys[i] = mix(1, i);
    for (uint32_t id = 1; id < reader->state->tree.entries_count; id++)
        read_entry(reader, id);
    EACH (part, fingerprint, parts)
        fingerprint->digest = mix(fingerprint->digest, part->digest);
}

bool check_state(struct state *state, const struct spec *spec, const struct snapshot *share,
                 struct check *check, struct error *error)
{
    uint64_t flat_size;
    if (!state_refresh(state, &flat_size, error))
        return false;
    struct fingerprint *fingerprint = &check->fingerprint;
    struct reader *reader = calloc(1, sizeof *reader);
    bool *weights = weights_find(state, spec);
    uint8_t *staging = state->device == NULL ? NULL : malloc(STAGING);
    if ((check->arena = arena_new()) != NULL)
        fingerprint->parts =
            arena_alloc(check->arena, min_u64(MAX_PARTS, state->tree.entries_count),
                        sizeof *fingerprint->parts);
    bool ok = (reader != NULL && weights != NULL && fingerprint->parts != NULL &&
               (staging != NULL || state->device == NULL)) ||
              FAIL(error, "out of memory while checking the state");
    if (ok) {
        reader->state = state;
        reader->share = share;
        reader->check = check;
        reader->weights = weights;
        reader->staging = staging;
        read_state(reader, flat_size);
    }
    free(staging);
    free(weights);
    free(reader);
    return ok;
}
