/* Any bytes as a manifest, a NUL, and then any bytes as each of its shares. The checksums are made
 * to hold, or nothing behind them would be reached. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "checkpoint/format/format.h"
#include "common/os/folder.h"
#include "tests/fuzz/scene.h"
#include "tests/support/memory_disk.h"

enum { TAIL_SIZE = 20, DIGITS = 16 };

static void put(struct disk *disk, const char *name, const void *bytes, size_t size)
{
    struct error error;
    disk_replace(disk, "save", name, &(struct iovec){(void *)bytes, size}, 1, &error);
}

static void read_share(struct disk *disk, const struct manifest *manifest, uint32_t share,
                       struct iovec file)
{
    struct stored_copy stored_copy = {
        {manifest->id, share, manifest->shares_count},
        {manifest->shares[share].size, XXH3_64bits(file.iov_base, file.iov_len)}};
    struct arena *arena = or_abort(arena_new());
    struct pool pool = {0};
    struct span whole = {0};
    struct snapshot snapshot;
    struct error error;
    expect(strchr(manifest->shares[share].file, '/') == NULL, "no path leaves the folder");
    put(disk, manifest->shares[share].file, file.iov_base, file.iov_len);
    enum condition read =
        share_read(disk, "save", &stored_copy,
                   (struct snapshot){manifest->state, .flat_size = manifest->flat_size}, &pool,
                   &whole, &error);
    expect(read == share_check(disk, "save", &stored_copy, &error), "reading and checking agree");
    expect(read == COPY_DURABLE || pool.entries == NULL, "nothing is allocated for a wrong size");
    if (read == COPY_DURABLE) {
        expect(snapshot_open(whole, &snapshot, arena, &error), "what is read can be loaded");
        share_measure(&snapshot);
    }
    span_drop(&whole);
    pool_clear(&pool);
    arena_free(arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t length = strnlen((const char *)data, size);
    struct iovec file = {(void *)(data + length + (length < size)),
                         size - length - (length < size)};
    struct memory_disk disk = memory_disk_new();
    struct arena *arena = or_abort(arena_new());
    struct manifest manifest;
    struct error error;
    char *text = xmemdup(data, length, 1);
    if (length >= TAIL_SIZE)
        memcpy(text + length - TAIL_SIZE,
               path_format("%016" PRIx64, XXH3_64bits(text, length - TAIL_SIZE)).text, DIGITS);
    put(&disk.disk, MANIFEST_FILE, text, length);
    if (manifest_read(&disk.disk, "save", &manifest, arena, &error) == COPY_DURABLE)
        for (uint32_t share = 0; share < manifest.shares_count; share++)
            read_share(&disk.disk, &manifest, share, file);
    free(text);
    arena_free(arena);
    memory_disk_clear(&disk);
    return 0;
}
