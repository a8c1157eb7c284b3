#include "tests/support/host_device.h"

#include <string.h>

#include "common/util/xalloc.h"
#include "tests/support/host_kernels.h"

/* Enough for the test models. Beyond it lies scratch, which is always written first. */
#define ZEROED (1 * MIB)

static struct buffer *allocate(struct device *device, size_t size)
{
    struct buffer *buffer = or_abort(buffer_new_private(size));
    (void)device;
    memset(buffer->bytes, 0, size < ZEROED ? size : 0);
    return buffer;
}

static bool holds_all(struct device *device, const void *address)
{
    (void)device;
    return address != NULL;
}

static bool holds_nothing(struct device *device, const void *address)
{
    return !holds_all(device, address);
}

static void run(struct device *device, enum kernel kernel, struct kernel_call call)
{
    (void)device;
    host_kernels_run(kernel, call, 1, 1);
}

static void copy(struct device *device, void *out, const void *in, size_t size)
{
    (void)device;
    if (size > 0)
        memcpy(out, in, size);
}

static void copy_to_host(struct device *device, struct span out, const void *in, uint32_t marks)
{
    (void)marks;
    copy(device, span_bytes(out), in, out.size);
}

static void set_mark(struct device *device, uint32_t mark)
{
    (void)device;
    (void)mark;
}

static bool has_passed(struct device *device, uint32_t mark)
{
    set_mark(device, mark);
    return true;
}

static void upload(struct device *device, void *out, struct span in)
{
    copy(device, out, span_bytes(in), in.size);
}

struct device host_device(bool holds_everything)
{
    return (struct device){.allocate = allocate,
                           .holds = holds_everything ? holds_all : holds_nothing,
                           .run = run,
                           .copy = copy,
                           .mark = set_mark,
                           .has_passed = has_passed,
                           .copy_to_host = copy_to_host,
                           .upload = upload};
}
