/* Judges each use of memory when it is put on a stream, so that timing plays no part. */
#include <stdlib.h>
#include <utlist.h>

#include "tests/gpu_double/cuda/internals.h"

struct access {
    const char *name;
    size_t begin, end;
    enum use use;
    size_t stream;
    uint32_t tick;
    struct access *next;
};

static struct region *region_for(const char *name, const struct touch *touch, CUcontext context)
{
    struct region *region = region_at(touch->address);
    if (region == NULL || (region->kind != REGION_DEVICE) != touch->pinned)
        violation("%s uses %#" PRIxPTR ", which is not %s memory", name, touch->address,
                  touch->pinned ? "pinned" : "device");
    size_t offset = touch->address - region->address;
    if (touch->size > region->size - offset)
        violation("%s is out of bounds: %zu bytes at %zu of %zu", name, touch->size, offset,
                  region->size);
    if (touch->address % touch->alignment != 0)
        violation("%s is misaligned: elements of %zu bytes at %zu", name, touch->alignment, offset);
    if (!touch->pinned && region->context != context)
        violation("%s uses the memory of another GPU", name);
    if (touch->use == USE_WRITE && region->read_only)
        violation("%s writes to memory that was registered as read-only", name);
    return region;
}

static void check_order(const struct access *old, const struct access *fresh,
                        const struct clock *clock)
{
    static const char *const verbs[] = {"reads", "writes", "updates"};
    if (old->end <= fresh->begin || fresh->end <= old->begin ||
        (old->use == fresh->use && fresh->use != USE_WRITE))
        return;
    if (old->stream == fresh->stream && old->tick == fresh->tick)
        violation("%s has buffers that overlap", fresh->name);
    if (old->tick > clock->ticks[old->stream])
        violation("unordered use: %s on stream %zu %s bytes %zu to %zu, and %s on stream %zu %s "
                  "%zu to %zu",
                  fresh->name, fresh->stream, verbs[fresh->use], fresh->begin, fresh->end,
                  old->name, old->stream, verbs[old->use], old->begin, old->end);
}

/* Whether nothing can conflict with `old` any more, but for what conflicts with `fresh` as well. */
static bool is_obsolete(const struct access *old, const struct access *fresh)
{
    bool covered = fresh->begin <= old->begin && old->end <= fresh->end;
    bool same_reader = old->use == fresh->use && old->stream == fresh->stream;
    return old->tick <= host_clock.ticks[old->stream] ||
           (covered && (fresh->use == USE_WRITE || same_reader));
}

static void note(struct region *region, struct access fresh, const struct clock *clock)
{
    struct access **link = &region->accesses;
    while (*link != NULL) {
        struct access *old = *link;
        check_order(old, &fresh, clock);
        if (is_obsolete(old, &fresh)) {
            *link = old->next;
            free(old);
        } else {
            link = &old->next;
        }
    }
    *link = bench_allocate(sizeof fresh);
    **link = fresh;
}

void accesses_admit(const struct task *task, CUcontext context, size_t stream,
                    const struct clock *clock)
{
    for (size_t i = 0; i < task->touch_count; i++) {
        const struct touch *touch = &task->touches[i];
        if (touch->size == 0)
            continue;
        struct region *region = region_for(task->name, touch, context);
        size_t begin = touch->address - region->address;
        *touch->bytes = region->bytes + begin;
        note(region,
             (struct access){task->name, begin, begin + touch->size, touch->use, stream,
                             clock->ticks[stream]},
             clock);
    }
}

void accesses_forget(struct region *region)
{
    struct access *access;
    struct access *following;
    LL_FOREACH_SAFE (region->accesses, access, following)
        free(access);
    region->accesses = NULL;
}
