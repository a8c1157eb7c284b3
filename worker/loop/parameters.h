/* parameters.h: the program's weights and moments, for the optimizers that the library runs. They
 * are updated here in sync mode, and are copies of the servers' in async mode. */
#ifndef PACE_WORKER_LOOP_PARAMETERS_H
#define PACE_WORKER_LOOP_PARAMETERS_H

#include "common/proto/ps.h"
#include "worker/reduce/totals.h"

/* Pointers into the program's memory; see pace_parameter. */
struct parameter {
    uint32_t group;
    uint8_t *values, *moments[MAX_MOMENTS];
    int64_t *updates;
};

/* Zeroed when empty. */
struct parameters {
    struct parameter *items; /* For each segment, or fewer until the job starts. */
    uint32_t items_count;
    struct update update; /* Its actions are those of the last parameters_close(). */
    struct device *device;
    struct striping striping;
    struct layout layout; /* On the host. */
    struct accumulator written;
    bool *is_written;
};

/* These return NULL without memory. New items are zeroed. */
struct parameter *parameters_at(struct parameters *parameters, uint32_t segment);
struct optimizer *parameters_group(struct parameters *parameters, uint32_t group);

/* Borrows the spec. Does nothing unless something is bound, or it is async. */
bool parameters_start(struct parameters *parameters, const struct spec *spec,
                      struct device *device);
void parameters_clear(struct parameters *parameters);

/* The step's gradient of this segment is now what is added to `written`. */
bool parameters_begin_writing(struct parameters *parameters, uint32_t segment, struct pool *pool,
                              struct error *error);
void parameters_forget_written(struct parameters *parameters);

/* Returns the step's gradients and buffers: as the program wrote them, or else as in `totals`. Sets
 * the update's actions. NULL on failure. */
struct contribution *parameters_close(struct parameters *parameters, const struct layout *layout,
                                      struct totals totals, struct pool *pool, struct error *error);

/* Applies the update to parameters on the host, as that of step `step`. */
void parameters_apply(const struct parameters *parameters, const struct contribution *gradients,
                      uint64_t step);

/* These copy all the values of a segment, which are in its wide type outside the program. */
void parameters_read(const struct parameters *parameters, uint32_t segment, uint8_t *wide);
void parameters_write(const struct parameters *parameters, uint32_t segment, const uint8_t *wide);

/* These copy between the program's memory and all stripes, which lie end to end. */
void parameters_pack(const struct parameters *parameters, uint64_t step, uint8_t *stripes);
void parameters_unpack(const struct parameters *parameters, enum pull_scope scope,
                       const uint8_t *stripes);

/* Takes a server's answer. False if it does not fit. */
bool parameters_take_changes(const struct parameters *parameters, struct range stripes,
                             struct span changes);

#endif
