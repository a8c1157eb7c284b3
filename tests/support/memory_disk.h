/* memory_disk.h: a test double of a disk. It proves nothing about a real one. */
#ifndef TEST_MEMORY_DISK_H
#define TEST_MEMORY_DISK_H

#include "checkpoint/disk.h"
#include "common/codec.h"

struct memory_file {
    char *path;
    struct bytes contents;
};

struct memory_disk {
    struct disk disk;
    struct memory_file *files; /* Folders too. */
    uint32_t files_count;
    bool full;
};

struct memory_disk memory_disk_new(void);
void memory_disk_clear(struct memory_disk *disk);

#endif
