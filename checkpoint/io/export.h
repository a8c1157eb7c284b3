/* export.h: exports part of a checkpoint as one safetensors file, from its shares in any order. */
#ifndef PACE_CHECKPOINT_IO_EXPORT_H
#define PACE_CHECKPOINT_IO_EXPORT_H

#include "common/tensor/snapshot.h"

struct export;

/* `part` is a path in the tree. With NULL it is "model", or everything if there is none. Tensors
 * are named by their keys below it, joined by '.'. NULL on failure. */
struct export *export_begin(const struct tree *tree, const char *part, uint64_t step,
                            const char *path, struct error *error);

bool export_add(struct export *export, const struct snapshot *share, struct error *error);

uint32_t export_tensors(const struct export *export);

/* Puts the file in its place, durably. */
bool export_finish(struct export *export, struct error *error);

/* Leaves no file unless it has finished. Accepts NULL. */
void export_free(struct export *export);

#endif
