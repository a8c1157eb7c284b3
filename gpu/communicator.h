/* communicator.h: one non-blocking NCCL communicator. The GPU's context must be current. */
#ifndef PACE_COMMUNICATOR_H
#define PACE_COMMUNICATOR_H

#include <nccl.h>

#include "gpu/device.h"
#include "gpu/driver.h"

#define NCCL_CALLS(X)                                                                              \
    X(ncclGetVersion)                                                                              \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommAbort)                                                                               \
    X(ncclGroupStart)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclAllReduce)                                                                               \
    X(ncclAllGather)                                                                               \
    X(ncclSend)                                                                                    \
    X(ncclRecv)

/* Zeroed at first. */
struct communicator {
    bool loaded;
    NCCL_CALLS(LOADED_CALL)
    ncclUniqueId id;
    uint32_t rank, size;
    ncclComm_t comm;
};

/* As in device.h, whose join() is the first two. For calls, NCCL_STATUS_DONE means that they are on
 * the stream, not that they ran. */
enum nccl_status communicator_name(struct communicator *communicator,
                                   uint8_t id[COMMUNICATOR_ID_SIZE], uint32_t rank, uint32_t size,
                                   struct error *error);
enum nccl_status communicator_join(struct communicator *communicator, struct error *error);
enum nccl_status communicator_call(struct communicator *communicator,
                                   const struct collective_call *calls, size_t count,
                                   CUstream stream, struct error *error);
enum nccl_status communicator_poll(struct communicator *communicator, struct error *error);
void communicator_abort(struct communicator *communicator);

#endif
