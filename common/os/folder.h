/* folder.h: durable file operations, and the files and locks of a job's or a node's folder. */
#ifndef PACE_COMMON_OS_FOLDER_H
#define PACE_COMMON_OS_FOLDER_H

#include <sys/types.h>

#include "common/util/error.h"
#include "common/util/path.h"

#define DATABASE_FILE "job.db"
#define RUN_KEY "run.key"
#define RUN_LOCK "run.lock"
#define COORD_LOCK "coord.lock"
#define JOIN_LOCK "join.lock"
#define NODE_LOCK "node.lock"
#define NODES_FOLDER "nodes"
#define IDENTITY_FILE "identity"
#define LOGS_FOLDER "logs"
#define STACK_SUFFIX ".stack"
#define TRACE_FILE "trace"

/* Makes the folder and its parents, durably. */
bool folder_make(const char *path, struct error *error);

/* The same, and closes it to other users if it is empty. */
bool folder_make_private(const char *dir, struct error *error);

/* Whether it is on a file system that is known to be this machine's own. */
bool folder_is_local(const char *path);

/* Makes the names in a folder durable. */
bool folder_sync(const char *path, struct error *error);

/* Makes the folder, as a private one, and locks it until the process ends. */
bool folder_lock(const char *folder, const char *lock, struct error *error);

/* The process that holds a lock, or 0. Never call it on a lock of your own: that would drop it. */
pid_t folder_lock_holder(const char *folder, const char *lock);

/* Replaces a small file in one step. */
bool file_replace(const char *folder, const char *name, const char *text, bool durable,
                  struct error *error);

/* At most the last `limit` bytes, with any NUL as a space. The caller frees them. */
char *file_tail(const char *path, size_t limit, struct error *error);

/* False with errno set. */
bool write_all(int fd, const void *bytes, size_t size);

/* Makes a path absolute, without following links. It need not exist. */
struct path path_absolute(const char *path);

/* Whether two paths name one folder, or one prefix in a bucket. `b` may be NULL. */
bool is_same_place(const char *a, const char *b);

#endif
