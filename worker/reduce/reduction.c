#include "worker/reduce/reduction.h"

#include <stdlib.h>
#include <utlist.h>

bool reduction_is_possible(const struct reduce *order, const struct contribution *parts,
                           uint32_t rank, uint32_t size, uint32_t slots, bool exact)
{
    const struct contribution *own = parts;
    EACH (part, order, parts) {
        if (!range_contains((struct range){0, slots}, part->slots) || part->rank >= size ||
            (part > order->parts && part[-1].slots.end != part->slots.begin) ||
            (exact && !range_is_subtree(part->slots, slots)))
            return false;
        if (part->rank != rank)
            continue;
        if (own == NULL || !ranges_equal(own->slots, part->slots))
            return false;
        own = own->next;
    }
    return parts != NULL && own == NULL && (exact || parts->next == NULL);
}

static void drop_slices(struct reduction *reduction)
{
    EACH (slice, reduction, slices)
        span_drop(&slice->span);
    free(reduction->slices);
    reduction->slices = NULL;
    reduction->slices_count = 0;
}

void reduction_clear(struct reduction *reduction)
{
    while (reduction->sums != NULL) {
        struct contribution *first = reduction->sums;
        DL_DELETE(reduction->sums, first);
        contribution_free(first);
    }
    drop_slices(reduction);
    free(reduction->calls.data);
    *reduction = (struct reduction){0};
}

static struct device *device_of(const struct reduction *reduction)
{
    return reduction->layout->gpu->device;
}

/* The new sum refers to `data`, or has a buffer of its own if that is NULL. NULL on failure. */
static struct contribution *add_sum(struct reduction *reduction, struct range slots,
                                    const struct span *data)
{
    struct contribution *sum = calloc(1, sizeof *sum);
    if (sum == NULL) {
        device_run_out(device_of(reduction));
        return NULL;
    }
    sum->slots = slots;
    DL_APPEND(reduction->sums, sum);
    if (data != NULL)
        sum->data = span_ref(*data);
    return data != NULL || gpu_take(reduction->layout->gpu, &sum->data) ? sum : NULL;
}

static void add_call(struct reduction *reduction, struct collective_call call)
{
    if (!bytes_append(&reduction->calls, &call, sizeof call))
        device_run_out(device_of(reduction));
}

static enum nccl_status make_calls(struct reduction *reduction)
{
    struct device *device = device_of(reduction);
    size_t count = reduction->calls.size / sizeof(struct collective_call);
    reduction->calls.size = 0;
    return device->failed ? NCCL_STATUS_FAILED
                          : device->communicate(device, (void *)reduction->calls.data, count);
}

/* A lone rank's parts are the node's sums. */
static enum nccl_status reduce_alone(struct reduction *reduction, const struct contribution *parts)
{
    for (const struct contribution *part = parts; part != NULL; part = part->next)
        if (add_sum(reduction, part->slots, &part->data) == NULL)
            return NCCL_STATUS_FAILED;
    reduction->stage = REDUCTION_DONE;
    return NCCL_STATUS_DONE;
}

/* Sums the bytes of `own` from `at` to `end`. */
static void add_allreduce(struct reduction *reduction, struct span own, uint64_t at, uint64_t end,
                          enum dtype dtype, uint32_t marks)
{
    uint64_t rounded_end = min_u64(end, reduction->bf16_bytes);
    if (at < rounded_end) {
        uint8_t *rounded = reduction->layout->gpu->rounded->bytes + at / 2;
        add_call(reduction, (struct collective_call){
                                CALL_ALLREDUCE, rounded, rounded, (rounded_end - at) / 2,
                                DTYPE_BF16, .marks = marks, .unrounded = span_bytes(own) + at});
        at = rounded_end;
    }
    if (at < end)
        add_call(reduction,
                 (struct collective_call){CALL_ALLREDUCE, span_bytes(reduction->sums->data) + at,
                                          span_bytes(own) + at, end - at, dtype, .marks = marks});
}

static void prepare_allreduce(struct reduction *reduction, struct range slots, struct span own)
{
    const struct layout *layout = reduction->layout;
    if (add_sum(reduction, slots, nccl_sums_in_place(layout->spec, false) ? &own : NULL) == NULL)
        return;
    /* A backward pass mostly goes from the last segment to the first. So the first bucket is
     * final only with the pass, and goes with the rest. */
    struct buckets buckets = layout->gpu->buckets;
    for (uint32_t i = buckets.count; i-- > 0;)
        add_allreduce(reduction, own, i * buckets.size,
                      min_u64((i + 1) * buckets.size, buckets.end), DTYPE_F32,
                      i == 0 ? 0 : UINT32_C(1) << i);
    uint64_t at = buckets.end;
    uint64_t end = 0;
    EACH (region, &layout->table, regions) {
        end += region->size;
        add_allreduce(reduction, own, at, end, region->dtype, 0);
        at = end;
    }
}

/* A sum that overflows is no fault of a sample's, so it is not reported as one. */
static void widen_sum(const struct reduction *reduction)
{
    struct gpu *gpu = reduction->layout->gpu;
    gpu_take_in(gpu, KERNEL_WIDEN,
                (struct kernel_call){span_bytes(reduction->sums->data), gpu->rounded->bytes,
                                     reduction->bf16_bytes / sizeof(float), DTYPE_BF16, .factor = 1,
                                     .word = NEVER});
}

static struct span slice_of(const struct reduction *reduction, struct span whole, uint32_t rank)
{
    size_t size = round_up(divide_up(reduction->layout->size, reduction->size), REGION_ALIGNMENT);
    return span_slice(whole, rank * size, size);
}

/* `own` is NULL for another rank's part. */
static void gather(struct reduction *reduction, const struct nccl_part *part,
                   const struct contribution *own, struct span place)
{
    struct device *device = device_of(reduction);
    reduction->slices[reduction->slices_count++] =
        (struct reduce_input){.range = part->slots, .span = span_ref(place)};
    if (own == NULL)
        add_call(reduction, (struct collective_call){CALL_RECEIVE, span_bytes(place), NULL,
                                                     place.size, .peer = part->rank});
    for (uint32_t rank = 0; own != NULL && rank < reduction->size; rank++) {
        const uint8_t *slice = span_bytes(slice_of(reduction, own->data, rank));
        if (rank == reduction->rank)
            device->copy(device, span_bytes(place), slice, place.size);
        else
            add_call(reduction,
                     (struct collective_call){CALL_SEND, NULL, slice, place.size, .peer = rank});
    }
}

/* Where slices wait to be added. Until the all-gather, a sum's buffer has room for them in the
 * other ranks' places. Further buffers are taken after those. */
struct spares {
    const struct contribution *next_sum;
    struct span buffer; /* Holds a reference. */
    uint32_t left;
};

static bool take_spare(const struct reduction *reduction, struct spares *spares, struct span *place)
{
    if (spares->left == 0) {
        const struct contribution *sum = spares->next_sum;
        span_drop(&spares->buffer);
        spares->left = reduction->size - (sum != NULL);
        if (sum != NULL) {
            spares->buffer = span_ref(sum->data);
            spares->next_sum = sum->next;
        } else if (!gpu_take(reduction->layout->gpu, &spares->buffer)) {
            return false;
        }
    }
    *place =
        slice_of(reduction, spares->buffer, (reduction->rank + spares->left--) % reduction->size);
    return true;
}

/* Additions are in place, so the first slice of each subtree goes where its sum belongs. */
static void prepare_gathering(struct reduction *reduction, const struct reduce *order,
                              struct range left, const struct contribution *own)
{
    while (range_length(left) > 0) {
        struct range subtree = range_first_subtree(left, spec_slots(reduction->layout->spec));
        if (add_sum(reduction, subtree, NULL) == NULL)
            return;
        left.begin = subtree.end;
    }
    const struct contribution *sum = reduction->sums;
    struct spares spares = {sum};
    EACH (part, order, parts) {
        const struct contribution *mine = part->rank == reduction->rank ? own : NULL;
        struct span place;
        own = mine == NULL ? own : own->next;
        if (sum != NULL && part->slots.begin == sum->slots.begin) {
            place = slice_of(reduction, sum->data, reduction->rank);
            sum = sum->next;
        } else if (!take_spare(reduction, &spares, &place)) {
            break;
        }
        gather(reduction, part, mine, place);
    }
    span_drop(&spares.buffer);
}

static void add_along_tree(struct reduction *reduction, struct reduce_input *slices, size_t count)
{
    const struct layout *layout = reduction->layout;
    uint64_t offset = slice_of(reduction, (struct span){0}, reduction->rank).offset;
    struct span stack[REDUCE_DEPTH];
    size_t depth = 0;
    reduce_arrange(slices, count, spec_slots(layout->spec), true);
    for (size_t i = 0; i < count; i++) {
        stack[depth++] = slices[i].span;
        for (uint32_t k = 0; k < slices[i].combines && depth > 1; k++, depth--)
            gpu_combine(layout->gpu, &layout->table, offset, stack[depth - 2], stack[depth - 1]);
    }
}

static void add_allgather(struct reduction *reduction, struct span whole)
{
    struct span own = slice_of(reduction, whole, reduction->rank);
    add_call(reduction, (struct collective_call){CALL_ALLGATHER, span_bytes(whole), span_bytes(own),
                                                 own.size});
}

static void prepare_allgather(struct reduction *reduction)
{
    const struct contribution *sum;
    uint32_t first = 0;
    DL_FOREACH (reduction->sums, sum) {
        uint32_t end = first;
        while (end < reduction->slices_count &&
               range_contains(sum->slots, reduction->slices[end].range))
            end++;
        add_along_tree(reduction, reduction->slices + first, end - first);
        first = end;
        add_allgather(reduction, sum->data);
    }
    drop_slices(reduction);
}

static enum nccl_status advance(struct reduction *reduction, enum nccl_status nccl_status)
{
    if (nccl_status == NCCL_STATUS_DONE && reduction->stage == REDUCTION_GATHERING) {
        reduction->stage = REDUCTION_SPREADING;
        prepare_allgather(reduction);
        nccl_status = make_calls(reduction);
    }
    if (nccl_status == NCCL_STATUS_DONE && reduction->bf16_bytes > 0)
        widen_sum(reduction);
    if (nccl_status == NCCL_STATUS_DONE)
        reduction->stage = REDUCTION_DONE;
    return nccl_status;
}

enum nccl_status reduction_start(struct reduction *reduction, const struct reduce *order,
                                 const struct contribution *parts, bool exact)
{
    struct range slots = {order->parts[0].slots.begin,
                          order->parts[order->parts_count - 1].slots.end};
    if (reduction->size == 1)
        return reduce_alone(reduction, parts);
    reduction->stage = exact ? REDUCTION_GATHERING : REDUCTION_SPREADING;
    reduction->bf16_bytes = order->as_bf16 && !exact ? reduction->layout->table.roundable_bytes : 0;
    if (!exact)
        prepare_allreduce(reduction, slots, parts->data);
    else if ((reduction->slices = calloc(order->parts_count, sizeof *reduction->slices)) == NULL)
        device_run_out(device_of(reduction));
    else
        prepare_gathering(reduction, order, slots, parts);
    return advance(reduction, make_calls(reduction));
}

void reduction_upload(struct reduction *reduction, struct span result, const struct span *place)
{
    struct device *device = device_of(reduction);
    const struct contribution *sum =
        add_sum(reduction, (struct range){0, spec_slots(reduction->layout->spec)}, place);
    if (sum == NULL)
        return;
    struct span own = slice_of(reduction, sum->data, reduction->rank);
    uint64_t at = own.offset - sum->data.offset;
    /* The last slices reach past the result's end. */
    if (at < result.size)
        device->upload(device, span_bytes(own),
                       span_slice(result, at, min_u64(own.size, result.size - at)));
    reduction->stage = REDUCTION_UPLOADED;
}

enum nccl_status reduction_start_allgather(struct reduction *reduction)
{
    reduction->stage = REDUCTION_SPREADING;
    add_allgather(reduction, reduction->sums->data);
    return advance(reduction, make_calls(reduction));
}

enum nccl_status reduction_poll(struct reduction *reduction)
{
    return advance(reduction, device_of(reduction)->poll(device_of(reduction)));
}
