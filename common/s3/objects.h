/* objects.h: reads, writes, lists and removes the objects in a bucket.
 *
 * A path is s3://bucket/key. Each function is false on failure, with an error that names the path.
 */
#ifndef PACE_COMMON_S3_OBJECTS_H
#define PACE_COMMON_S3_OBJECTS_H

#include "common/s3/client.h"

/* The object appears whole or not at all. A large one goes in several parts at a time, straight
 * from the caller's memory. */
bool s3_write(struct s3 *s3, const char *path, const struct iovec *parts, size_t count,
              struct error *error);

bool s3_read(struct s3 *s3, const char *path, uint64_t offset, void *bytes, size_t size,
             struct error *error);

/* The size is NEVER if there is no such object. */
bool s3_size(struct s3 *s3, const char *path, uint64_t *size, struct error *error);

bool s3_remove(struct s3 *s3, const char *path, struct error *error);

/* Appends the names of the objects and the further prefixes right below `folder`. */
bool s3_list(struct s3 *s3, const char *folder, struct strings *names, struct error *error);

/* Appends the key and then the id of each unfinished upload whose path begins with `prefix`. It
 * finds none if the server or the credentials do not allow the question. */
bool s3_list_uploads(struct s3 *s3, const char *prefix, struct strings *uploads,
                     struct error *error);

/* Those of just this path. Their parts would be kept and billed for ever. */
bool s3_abort_uploads(struct s3 *s3, const char *path, struct error *error);

#endif
