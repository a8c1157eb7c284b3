/* device.h: one GPU, as a worker's state machine sees it. The simulator has its own implementation
 * of this interface.
 *
 * Kernels and small copies go on the caller's stream, in order with the program's own work.
 * Communication has a stream of its own, which an event holds back until that work is done. */
#ifndef PACE_DEVICE_H
#define PACE_DEVICE_H

#include "common/mem/buffer.h"
#include "gpu/kernels.h"

/* Of NCCL's name for a communicator. */
enum { COMMUNICATOR_ID_SIZE = 128 };

/* A mark is a point in the caller's stream. In a set of them each is a bit, and the empty set
 * stands for all the work that is on that stream. */
enum { DEVICE_MARKS = 8 };

enum collective_kind { CALL_ALLREDUCE, CALL_ALLGATHER, CALL_SEND, CALL_RECEIVE };

struct collective_call {
    enum collective_kind kind;
    void *out;
    const void *in;
    size_t size;      /* Of one rank's input, in bytes. */
    enum dtype dtype; /* For an allreduce, which adds floats, and takes the maximum of I64. */
    uint32_t peer;
    /* What it waits for. A call with marks runs by itself, and comes before those without. Every
     * rank must agree on which calls have any. */
    uint32_t marks;
    /* If not NULL, float32 numbers that are first rounded to `dtype`, into `out`. */
    const void *unrounded;
};

enum nccl_status {
    NCCL_STATUS_BUSY,
    NCCL_STATUS_DONE,
    NCCL_STATUS_FAILED, /* A new communicator may do better. */
    NCCL_STATUS_FATAL,  /* None will, between these processes. */
};

struct device {
    int ordinal;
    /* The first failure is final: from then on the calls do nothing, and copies leave garbage. */
    bool failed, out_of_memory;
    struct error error;

    /* Zeroed. NULL on failure. Dropping it may wait for the whole GPU, so keep it to the end. */
    struct buffer *(*allocate)(struct device *device, size_t size);

    /* False for the host's memory. */
    bool (*holds)(struct device *device, const void *address);

    void (*run)(struct device *device, enum kernel kernel, struct kernel_call call);

    /* To, from or within the GPU. When it returns, it is done with the host's memory. */
    void (*copy)(struct device *device, void *out, const void *in, size_t size);

    /* Moves a mark to the end of the work that is now on the caller's stream. */
    void (*mark)(struct device *device, uint32_t mark);
    bool (*has_passed)(struct device *device, uint32_t mark);

    /* A copy for a shared buffer, on the stream for communication. The buffer stays pinned. */
    void (*copy_to_host)(struct device *device, struct span out, const void *in, uint32_t marks);
    void (*upload)(struct device *device, void *out, struct span in);
    struct strbuf unpinned; /* Empty, or why the driver has refused to pin one. */

    /* These start something, and poll() says how it goes: one thing at a time. Rank 0 fills in the
     * id. After a failure, which `problem` describes, only abort() may follow. While calls are
     * under way, anything else here can wait for a peer that is dead. */
    enum nccl_status (*join)(struct device *device, uint8_t id[COMMUNICATOR_ID_SIZE], uint32_t rank,
                             uint32_t size);
    enum nccl_status (*communicate)(struct device *device, const struct collective_call *calls,
                                    size_t count);
    enum nccl_status (*poll)(struct device *device);
    struct error problem;

    /* Ends the communicator, if there is one. What it was writing is garbage. It waits only until
     * NCCL has let go of that memory, but even that can hang. */
    void (*abort)(struct device *device);
};

/* Fails it for a lack of the host's memory. */
static inline void device_run_out(struct device *device)
{
    if (!device->failed)
        error_set(&device->error, "out of memory");
    device->out_of_memory |= !device->failed;
    device->failed = true;
}

/* The rest is for real GPUs. */

/* The number of visible GPUs, if that includes GPU `ordinal`. Otherwise 0. */
int device_count(int ordinal, struct error *error);

/* Loads NCCL. Its version, as in 22809, or 0 if there is none that will do. */
int device_nccl_version(struct error *error);

/* NULL on failure. */
struct device *device_open(int ordinal, struct error *error);

/* Accepts NULL. Drop its buffers first. */
void device_close(struct device *device);

/* The caller's work on the new stream follows its work on the old one. */
void device_set_stream(struct device *device, void *stream);

/* Lets go of pinned buffers that their owners have given up. */
void device_trim(struct device *device);

#endif
