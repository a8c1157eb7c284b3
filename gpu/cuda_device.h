/* cuda_device.h: what the files behind a real `struct device` share. */
#ifndef PACE_CUDA_DEVICE_H
#define PACE_CUDA_DEVICE_H

#include <pthread.h>

#include "gpu/communicator.h"

/* Pinned memory, through which the host's own travels. The GPU works on one half while the
 * processor works on the other. */
#define STAGE_SIZE (4 * MIB)

struct stage {
    uint8_t *bytes;
    CUevent free; /* Follows the last copy that uses it. */
};

struct pin {
    struct buffer *buffer; /* Kept. */
    bool registered;       /* If the driver has refused, it goes through the stages. */
    struct pin *prev, *next;
};

enum nccl_activity { NCCL_IDLE, NCCL_NAMED, NCCL_JOINING, NCCL_LAUNCHING, NCCL_RUNNING };

struct collectives {
    struct communicator communicator;
    enum nccl_activity activity;
    struct collective_call *calls;
    size_t calls_count, launched;

    /* While it `is_aborting`, the last three are that thread's. */
    bool is_aborting;
    pthread_t aborter;
    uint64_t aborted_at_ms;
    struct communicator aborted;
    bool has_launched;
    CUdeviceptr reserve;
};

struct cuda_device {
    struct device device;
    struct driver driver;
    CUdevice handle;
    CUcontext context;
    CUmodule module;
    CUfunction kernels[KERNEL_COUNT];
    CUstream callers, own;
    CUevent handover, finished, marks[DEVICE_MARKS];

    struct stage stages[2];
    uint32_t stage;
    size_t staged; /* Bytes of that stage which uploads have taken. */
    struct pin *pins;

    struct collectives nccl;
    struct cuda_device *abandoned_before; /* See device_close(). */
};

/* Makes the GPU's context current, until cuda_leave(). NULL if the GPU has failed. */
struct cuda_device *cuda_enter(struct device *device);
void cuda_leave(struct cuda_device *cuda);

/* Makes the first failure final. False from then on. */
bool cuda_check(struct cuda_device *cuda, CUresult result, const char *call);

/* Calls the driver unless the GPU has failed, and is whether that worked. */
#define CUDA(cuda, call, ...)                                                                      \
    cuda_check(cuda, (cuda)->device.failed ? CUDA_SUCCESS : (cuda)->driver.call(__VA_ARGS__), #call)

void cuda_launch(struct cuda_device *cuda, CUstream stream, enum kernel kernel,
                 struct kernel_call call);

/* Holds the stream for communication back until the caller's has passed the marks. */
void cuda_follow_marks(struct cuda_device *cuda, uint32_t marks);

/* collectives.c */
enum nccl_status collectives_join(struct device *device, uint8_t id[COMMUNICATOR_ID_SIZE],
                                  uint32_t rank, uint32_t size);
enum nccl_status collectives_communicate(struct device *device, const struct collective_call *calls,
                                         size_t count);
enum nccl_status collectives_poll(struct device *device);
void collectives_abort(struct device *device);

/* False if an abort is stuck, whose thread then keeps the device for good. */
bool collectives_close(struct cuda_device *cuda);

/* copies.c */
bool copies_holds(struct device *device, const void *address);
void copies_copy(struct device *device, void *out, const void *in, size_t size);
void copies_unload(struct device *device, struct span out, const void *in, uint32_t marks);
void copies_upload(struct device *device, void *out, struct span in);

/* With the context current. Without `all`, only buffers that their owners have given up. */
void copies_unpin(struct cuda_device *cuda, bool all);

#endif
