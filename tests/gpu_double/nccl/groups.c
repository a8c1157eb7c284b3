/* Collects a thread's calls into a group, and puts that on its stream. */
#include <stdlib.h>

#include "tests/gpu_double/nccl/internals.h"

static _Thread_local struct {
    unsigned depth;
    struct group *group;
    CUstream stream;
} pending;

static size_t type_size(ncclDataType_t type)
{
    static const uint8_t sizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    if (type >= ncclNumTypes)
        violation("NCCL has no type %d", (int)type);
    return sizes[type];
}

static bool is_in_place(const struct call *call, ncclComm_t comm)
{
    size_t own_part = call->signature.kind == KIND_ALLGATHER ? (size_t)comm->rank * call->size : 0;
    return is_collective(call) && call->in_address == call->out_address + own_part;
}

/* The calls of a group have no order among them, so none may write what another uses. */
static CUresult submit(struct group *group, CUstream *stream)
{
    struct touch *touches = bench_allocate(2 * group->count * sizeof *touches);
    size_t count = 0;
    for (size_t i = 0; i < group->count; i++) {
        struct call *call = &group->calls[i];
        size_t alignment = type_size(call->signature.type);
        if (call->signature.kind != KIND_RECEIVE && !is_in_place(call, group->comm))
            touches[count++] =
                (struct touch){call->in_address, call->size, alignment, USE_READ, &call->in};
        touches[count++] = (struct touch){call->out_address, output_size(call, group->comm),
                                          alignment, USE_WRITE, &call->out};
    }
    CUresult result =
        double_begin_launch(group->comm->context, stream,
                            (struct task){"an NCCL group", touches, count, group_run, group});
    free(touches);
    return result;
}

static ncclResult_t launch(struct group *group, CUstream stream)
{
    static _Atomic uint64_t groups;
    ncclComm_t comm = group->comm;
    uint32_t peers = group_peers(group);
    comm_require_ready(comm, "ncclGroupEnd");
    group->number = ++groups;
    comm->users++;
    if (submit(group, &stream) != CUDA_SUCCESS) {
        free(group);
        comm_release(comm);
        set_last_error("Cuda failure 'an illegal memory access was encountered'");
        comm->error = ncclUnhandledCudaError;
        return ncclUnhandledCudaError;
    }
    if (comm->stream != NULL && comm->stream != stream)
        violation("the double has only one stream for each communicator");
    comm->stream = stream;
    return comm_follow_launch(comm, peers);
}

ncclResult_t ncclGroupStart(void)
{
    pending.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    struct group *group = pending.group;
    if (pending.depth == 0)
        violation("ncclGroupEnd without ncclGroupStart");
    if (--pending.depth > 0 || group == NULL)
        return ncclSuccess;
    pending.group = NULL;
    return launch(group, pending.stream);
}

static ncclResult_t post(const char *name, struct signature signature, const void *in, void *out,
                         int peer, ncclComm_t comm, CUstream stream)
{
    size_t count = pending.group == NULL ? 0 : pending.group->count;
    size_t size = 0;
    comm_require_ready(comm, name);
    if (peer < 0 || peer >= comm->size)
        violation("%s with rank %d of %d", name, peer, comm->size);
    if (__builtin_mul_overflow(signature.count, type_size(signature.type), &size))
        violation("%s is out of bounds", name);
    if (count == MOST_CALLS ||
        (count > 0 && (pending.group->comm != comm || pending.stream != stream)))
        violation("the double's groups have one communicator, one stream and %d calls", MOST_CALLS);
    struct group *group =
        realloc(pending.group, sizeof *group + (count + 1) * sizeof *group->calls);
    if (group == NULL)
        violation("the host has no memory left");
    *group = (struct group){.comm = comm, .count = count + 1};
    group->calls[count] = (struct call){signature, peer, size, (uintptr_t)in, (uintptr_t)out};
    pending.group = group;
    pending.stream = stream;
    /* A call outside of a group is a group of its own. */
    ncclGroupStart();
    return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return post("ncclAllReduce", (struct signature){KIND_ALLREDUCE, type, op, count}, in, out, 0,
                comm, stream);
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    return post("ncclAllGather", (struct signature){KIND_ALLGATHER, type, .count = count}, in, out,
                0, comm, stream);
}

ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return post("ncclSend", (struct signature){KIND_SEND, type, .count = count}, in, NULL, peer,
                comm, stream);
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return post("ncclRecv", (struct signature){KIND_RECEIVE, type, .count = count}, NULL, out, peer,
                comm, stream);
}
