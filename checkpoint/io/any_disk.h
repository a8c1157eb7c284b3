/* any_disk.h: the disk for paths on this machine and in buckets alike. */
#ifndef PACE_CHECKPOINT_IO_ANY_DISK_H
#define PACE_CHECKPOINT_IO_ANY_DISK_H

#include "checkpoint/format/disk.h"

/* `on_wait` is called about once a second while a bucket is at work. It may be NULL. */
struct disk disk_any(void (*on_wait)(void));

/* Lists the place in a bucket, and writes, reads and removes a small object there. On failure,
 * `is_refusal` says that the server has refused it, and was not merely out of reach. */
bool bucket_check(const char *place, bool *is_refusal, struct error *error);

/* Ends the connections to buckets, which child processes would otherwise inherit. */
void buckets_disconnect(void);

#endif
