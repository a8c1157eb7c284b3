/* Device memory, whose addresses the host cannot read, and pinned memory. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <utlist.h>

#include "tests/gpu_double/cuda/internals.h"

/* All that cuMemAlloc promises, and so all that it gives. */
enum { DEVICE_ALIGNMENT = 256 };

static struct region *regions;
static size_t device_bytes;

struct region *region_at(uintptr_t address)
{
    struct region *region;
    DL_FOREACH (regions, region)
        if (address - region->address < region->size)
            return region;
    return NULL;
}

static struct region *add(enum region_kind kind, uintptr_t address, size_t size, void *bytes)
{
    struct region *region = bench_allocate(sizeof *region);
    *region = (struct region){kind, current_context(), address, size, bytes};
    DL_APPEND(regions, region);
    return region;
}

/* A device's addresses stay reserved, so that a stale one never finds new memory. */
static void drop(struct region *region)
{
    if (region->kind == REGION_DEVICE)
        device_bytes -= region->size;
    if (region->kind != REGION_REGISTERED)
        free(region->bytes);
    accesses_forget(region);
    DL_DELETE(regions, region);
    free(region);
}

void regions_drop(CUcontext context)
{
    struct region *region;
    struct region *following;
    DL_FOREACH_SAFE (regions, region, following)
        if (region->context == context)
            drop(region);
}

static void *new_garbage(size_t size)
{
    void *bytes = NULL;
    if (posix_memalign(&bytes, DEVICE_ALIGNMENT, size) != 0)
        return NULL;
    /* Memory that is only held in reserve would take long to fill. */
    fill_with_garbage(bytes, size < 256 * MIB ? size : 0);
    return bytes;
}

static CUresult allocate(CUdeviceptr *address, size_t size)
{
    if (size == 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (size > setting("GPU_MEMORY", 16ULL << 30) - device_bytes)
        return CUDA_ERROR_OUT_OF_MEMORY;
    void *reserved = mmap(NULL, size + 2 * DEVICE_ALIGNMENT, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    void *bytes = reserved == MAP_FAILED ? NULL : new_garbage(size);
    if (bytes == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *address = add(REGION_DEVICE, (uintptr_t)reserved + DEVICE_ALIGNMENT, size, bytes)->address;
    device_bytes += size;
    counter_add(COUNTER_ALLOCATED, size);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
{
    return IN_CONTEXT(allocate(address, size));
}

static CUresult allocate_pinned(void **bytes, size_t size)
{
    if ((*bytes = new_garbage(size)) == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    add(REGION_HOST_ALLOCATED, (uintptr_t)*bytes, size, *bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **bytes, size_t size, unsigned flags)
{
    (void)flags;
    return IN_CONTEXT(size == 0 ? CUDA_ERROR_INVALID_VALUE : allocate_pinned(bytes, size));
}

/* Whether the whole range is mapped with permissions that start like `wanted`. */
static bool is_mapped(uintptr_t begin, uintptr_t end, const char *wanted)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL;
    size_t capacity = 0;
    if (maps == NULL)
        violation("cannot read /proc/self/maps");
    while (begin < end && getline(&line, &capacity, maps) > 0) {
        char *rest = NULL;
        uintptr_t low = strtoull(line, &rest, 16);
        uintptr_t high = strtoull(rest + 1, &rest, 16);
        if (low <= begin && begin < high && strncmp(rest + 1, wanted, strlen(wanted)) == 0)
            begin = high;
    }
    free(line);
    fclose(maps);
    return begin >= end;
}

static CUresult pin(void *bytes, size_t size, bool read_only)
{
    uintptr_t address = (uintptr_t)bytes;
    struct region *region;
    if (setting("GPU_NO_PINNING", 0) != 0)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (size == 0 || !is_mapped(address, address + size, read_only ? "r" : "rw"))
        return CUDA_ERROR_INVALID_VALUE;
    DL_FOREACH (regions, region)
        if (address < region->address + region->size && region->address < address + size)
            return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    add(REGION_REGISTERED, address, size, bytes)->read_only = read_only;
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *bytes, size_t size, unsigned flags)
{
    return IN_CONTEXT(pin(bytes, size, (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0));
}

static CUresult drop_at(enum region_kind kind, uintptr_t address, const char *call)
{
    struct region *region = region_at(address);
    if (region == NULL || region->kind != kind || region->address != address)
        violation("%s of %#" PRIxPTR ", where no such memory begins", call, address);
    drop(region);
    return CUDA_SUCCESS;
}

/* It waits after a fault too, when the caller goes on to unmap what a copy may still be using. */
static CUresult give_up(enum region_kind kind, uintptr_t address, const char *call)
{
    pthread_mutex_lock(&driver_lock);
    if (driver_status() == CUDA_SUCCESS && current_context() != NULL) {
        counter_add(COUNTER_DEVICE_WAITS, 1);
        await_whole_device();
    }
    CUresult status = context_status(current_context());
    return unlocking(status == CUDA_SUCCESS ? drop_at(kind, address, call) : status);
}

CUresult cuMemFree(CUdeviceptr address)
{
    return give_up(REGION_DEVICE, address, "cuMemFree");
}

CUresult cuMemFreeHost(void *bytes)
{
    return give_up(REGION_HOST_ALLOCATED, (uintptr_t)bytes, "cuMemFreeHost");
}

CUresult cuMemHostUnregister(void *bytes)
{
    return give_up(REGION_REGISTERED, (uintptr_t)bytes, "cuMemHostUnregister");
}

static void describe(const struct region *region, CUpointer_attribute attribute, void *value)
{
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = region == NULL                  ? 0
                             : region->kind == REGION_DEVICE ? CU_MEMORYTYPE_DEVICE
                                                             : CU_MEMORYTYPE_HOST;
        break;
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)value = region == NULL ? NULL : region->context;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = region == NULL ? CU_DEVICE_INVALID : region->context->ordinal;
        break;
    default:
        violation("the double does not know pointer attribute %d", (int)attribute);
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address)
{
    pthread_mutex_lock(&driver_lock);
    for (unsigned i = 0; i < count && driver_status() == CUDA_SUCCESS; i++)
        describe(region_at(address), attributes[i], values[i]);
    return unlocking(driver_status());
}
