/* real_disk.h: the implementation of struct disk on the real file system. */
#ifndef PACE_CHECKPOINT_IO_REAL_DISK_H
#define PACE_CHECKPOINT_IO_REAL_DISK_H

#include "checkpoint/format/disk.h"

struct disk disk_real(void);

#endif
