/* memory_disk.h: a test double of a disk. It proves nothing about a real one. */
#ifndef TEST_MEMORY_DISK_H
#define TEST_MEMORY_DISK_H

#include "checkpoint/format/disk.h"
#include "common/util/codec.h"
#include "tests/support/chance.h"

struct memory_file {
    char *path;
    struct bytes contents;
    bool absent; /* Only among the durable ones. */
};

struct memory_disk {
    struct disk disk;
    struct memory_file *files; /* Folders too. */
    uint32_t files_count;
    struct memory_file
        *durable; /* What was under each name that has changed since its last sync. */
    uint32_t durable_count;
    bool full, sync_fails;
    uint64_t operations;
    uint64_t fails_at; /* That operation fails, counting from 1, unless this is 0. */
    bool stays_dead;   /* So does every later one, as after a crash. */
};

struct memory_disk memory_disk_new(void);
void memory_disk_clear(struct memory_disk *disk);

/* Each name that is not durable may or may not go back to what it was. */
void memory_disk_cut_power(struct memory_disk *disk, struct chance *chance);

/* Durably removes whatever has this in its path. */
void memory_disk_erase(struct memory_disk *disk, const char *part);

#endif
