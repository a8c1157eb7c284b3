#include "worker/loop/outer.h"

#include <stdlib.h>
#include <string.h>

/* One segment that is merged, in its wide type. */
struct piece {
    uint32_t segment;
    enum segment_role role;
    enum dtype dtype, wide;
    uint64_t offset, count, size;
};

/* Goes on to the next piece. Begin with `piece->segment` at UINT32_MAX. */
static bool next_piece(const struct outer *outer, struct piece *piece)
{
    const struct spec *spec = &outer->layout.spec;
    for (uint32_t i = piece->segment + 1; i + 1 < spec->segments_count; i++) {
        const struct segment *segment = &spec->segments[i];
        enum dtype wide = dtype_wide(segment->dtype);
        uint64_t count = segment_elements(segment);
        if (segment_dense_size(segment) == 0)
            continue;
        *piece = (struct piece){
            i,     segment->role,           segment->dtype, wide, outer->layout.offsets[i],
            count, count * dtype_size(wide)};
        return true;
    }
    return false;
}

#define EACH_PIECE(piece, outer)                                                                   \
    for (struct piece piece = {UINT32_MAX}; next_piece(outer, &(piece));)

static inline double get(const struct piece *piece, const uint8_t *values, uint64_t i)
{
    float narrow;
    double wide;
    if (piece->wide == DTYPE_F32)
        return *(float *)memcpy(&narrow, values + i * sizeof narrow, sizeof narrow);
    return *(double *)memcpy(&wide, values + i * sizeof wide, sizeof wide);
}

static inline void set(const struct piece *piece, uint8_t *values, uint64_t i, double value)
{
    if (piece->wide == DTYPE_F32)
        memcpy(values + i * sizeof(float), &(float){(float)value}, sizeof(float));
    else
        memcpy(values + i * sizeof value, &value, sizeof value);
}

/* A mask's infinities have not moved. */
static inline double moved(double from, double to)
{
    return from == to ? 0 : to - from;
}

bool outer_init(struct outer *outer, const struct spec *spec, const struct parameters *parameters)
{
    uint64_t largest = 0;
    *outer = (struct outer){parameters};
    if (!merge_layout_init(&outer->layout, spec))
        return false;
    EACH_PIECE (piece, outer) {
        largest = max_u64(largest, piece.size);
        outer->size = max_u64(outer->size, piece.offset + piece.size);
        outer->weights += piece.role == ROLE_GRADIENT ? piece.count : 0;
    }
    outer->shared = calloc(outer->size + 1, 1);
    outer->momentum = calloc(outer->weights + 1, sizeof *outer->momentum);
    outer->scratch = malloc(largest + 1);
    return outer->shared != NULL && outer->momentum != NULL && outer->scratch != NULL;
}

void outer_clear(struct outer *outer)
{
    merge_layout_clear(&outer->layout);
    free(outer->shared);
    free(outer->kept);
    free(outer->momentum);
    free(outer->scratch);
    *outer = (struct outer){0};
}

static void read_values(const struct outer *outer, uint8_t *to)
{
    EACH_PIECE (piece, outer)
        parameters_read(outer->parameters, piece.segment, to + piece.offset);
}

void outer_adopt(struct outer *outer)
{
    read_values(outer, outer->shared);
}

bool outer_differs(const struct outer *outer, bool only_weights)
{
    EACH_PIECE (piece, outer) {
        if (only_weights && piece.role != ROLE_GRADIENT)
            continue;
        parameters_read(outer->parameters, piece.segment, outer->scratch);
        if (memcmp(outer->scratch, outer->shared + piece.offset, piece.size) != 0)
            return true;
    }
    return false;
}

void outer_write(const struct outer *outer)
{
    EACH_PIECE (piece, outer)
        parameters_write(outer->parameters, piece.segment, outer->shared + piece.offset);
}

bool outer_keep(struct outer *outer)
{
    if (outer->kept == NULL && (outer->kept = malloc(outer->size + 1)) == NULL)
        return false;
    read_values(outer, outer->kept);
    return true;
}

/* An average stays as it is: it forgets its past, and a variance could turn negative. */
void outer_correct(const struct outer *outer)
{
    uint8_t *values = outer->scratch;
    EACH_PIECE (piece, outer) {
        const uint8_t *shared = outer->shared + piece.offset;
        const uint8_t *kept = outer->kept + piece.offset;
        if (piece.role == ROLE_AVERAGE)
            continue;
        parameters_read(outer->parameters, piece.segment, values);
        if (piece.role == ROLE_MAXIMUM)
            kernels_best()->accumulate[DTYPE_I64](values, shared, 1, piece.count);
        for (uint64_t i = 0; piece.role != ROLE_MAXIMUM && i < piece.count; i++)
            set(&piece, values, i,
                get(&piece, values, i) + moved(get(&piece, kept, i), get(&piece, shared, i)));
        parameters_write(outer->parameters, piece.segment, values);
    }
}

void outer_measure(const struct outer *outer, double weight, bool from_kept, uint8_t *out)
{
    read_values(outer, out);
    EACH_PIECE (piece, outer) {
        bool is_corrected = !from_kept || piece.role == ROLE_AVERAGE;
        const uint8_t *from = (is_corrected ? outer->shared : outer->kept) + piece.offset;
        uint8_t *values = out + piece.offset;
        double factor = piece.role == ROLE_TOTAL ? 1 : weight;
        for (uint64_t i = 0; piece.role != ROLE_MAXIMUM && i < piece.count; i++)
            set(&piece, values, i, factor * moved(get(&piece, from, i), get(&piece, values, i)));
    }
}

/* Nesterov's momentum, as in DiLoCo. A round that was cut short spends only its fraction of the
 * momentum, so that each change moves the weights as far in the end as it would have. */
static void update_weights(const struct piece *piece, uint8_t *shared, const uint8_t *sum,
                           float *momentum, struct outer_step step)
{
    double mu = step.settings.momentum;
    bool is_plain = step.is_alone || step.is_edited;
    double decay = step.is_edited ? 0 : 1 - step.fraction * (1 - mu);
    double of_change = is_plain ? 1 : step.settings.lr * (1 + mu);
    double of_momentum = is_plain ? 0 : step.settings.lr * step.fraction * mu * mu;
    double taken = is_plain ? 0 : 1;
    for (uint64_t i = 0; i < piece->count; i++) {
        double change = get(piece, sum, i) / step.weight;
        set(piece, shared, i,
            get(piece, shared, i) + of_change * change + of_momentum * momentum[i]);
        momentum[i] = (float)(decay * momentum[i] + taken * change);
    }
}

void outer_apply(struct outer *outer, const uint8_t *merge, struct outer_step step)
{
    float *momentum = outer->momentum;
    EACH_PIECE (piece, outer) {
        uint8_t *shared = outer->shared + piece.offset;
        const uint8_t *sum = merge + piece.offset;
        if (piece.role == ROLE_MAXIMUM) {
            memcpy(shared, sum, piece.size);
            continue;
        }
        if (piece.role == ROLE_GRADIENT) {
            update_weights(&piece, shared, sum, momentum, step);
            momentum += piece.count;
        } else {
            kernels_best()->accumulate[piece.wide](
                shared, sum, piece.role == ROLE_TOTAL ? 1 : 1 / step.weight, piece.count);
        }
        /* The shared values must be ones that the program can hold. */
        if (piece.dtype != piece.wide) {
            kernels_best()->narrow[piece.dtype](outer->scratch, shared, 1, piece.count);
            kernels_best()->widen[piece.dtype](shared, outer->scratch, 1, piece.count);
        }
    }
}
