#include "gpu/communicator.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"

#define LIBRARY "libnccl.so.2"

/* Earlier ones cannot abort a communicator that is still connecting. */
#define OLDEST_VERSION NCCL_VERSION(2, 19, 0)

_Static_assert(sizeof(ncclUniqueId) == COMMUNICATOR_ID_SIZE, "the size of an id");

static bool find_calls(struct communicator *communicator, void *library)
{
    bool found = true;
#define FIND(name) found = found && FIND_CALL(communicator, library, name);
    NCCL_CALLS(FIND)
#undef FIND
    return found;
}

/* A process has one NCCL, the first that is loaded. So this comes late, and takes the framework's.
 */
static bool load(struct communicator *communicator, struct error *error)
{
    int version = 0;
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    if (library == NULL && (library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL)) == NULL)
        return FAIL(error, "there is no NCCL (%s); install it, or add it to LD_LIBRARY_PATH",
                    dlerror());
    if (!find_calls(communicator, library) ||
        communicator->ncclGetVersion(&version) != ncclSuccess || version < OLDEST_VERSION)
        return FAIL(error, "this NCCL is older than 2.19; upgrade it");
    return communicator->loaded = true;
}

int device_nccl_version(struct error *error)
{
    struct communicator communicator = {0};
    int version = 0;
    if (load(&communicator, error))
        communicator.ncclGetVersion(&version);
    return version;
}

static enum nccl_status judge(const struct communicator *communicator, ncclResult_t result,
                              struct error *error)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return result == ncclSuccess ? NCCL_STATUS_DONE : NCCL_STATUS_BUSY;
    const char *details = communicator->ncclGetLastError(NULL);
    error_set(error, "NCCL says: %s%s%s", communicator->ncclGetErrorString(result),
              text_is_set(details) ? ": " : "", text_is_set(details) ? details : "");
    return result == ncclInvalidUsage || result == ncclInvalidArgument ? NCCL_STATUS_FATAL
                                                                       : NCCL_STATUS_FAILED;
}

enum nccl_status communicator_name(struct communicator *communicator,
                                   uint8_t id[COMMUNICATOR_ID_SIZE], uint32_t rank, uint32_t size,
                                   struct error *error)
{
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (text_is_set(blocking) && strcmp(blocking, "0") != 0) {
        error_set(error, "NCCL_COMM_BLOCKING would let a dead peer hang this worker; unset it");
        return NCCL_STATUS_FATAL;
    }
    if (!communicator->loaded && !load(communicator, error))
        return NCCL_STATUS_FATAL;
    communicator->rank = rank;
    communicator->size = size;
    memcpy(&communicator->id, id, COMMUNICATOR_ID_SIZE);
    ncclResult_t result =
        rank == 0 ? communicator->ncclGetUniqueId(&communicator->id) : ncclSuccess;
    memcpy(id, &communicator->id, COMMUNICATOR_ID_SIZE);
    return judge(communicator, result, error);
}

enum nccl_status communicator_join(struct communicator *communicator, struct error *error)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result =
        communicator->ncclCommInitRankConfig(&communicator->comm, (int)communicator->size,
                                             communicator->id, (int)communicator->rank, &config);
    /* Some versions return success for what they have only begun. */
    return judge(communicator, result == ncclSuccess ? ncclInProgress : result, error);
}

static ncclResult_t enqueue_call(const struct communicator *nccl,
                                 const struct collective_call *call, CUstream stream)
{
    /* Older headers name it only for C++. */
    enum { BFLOAT16 = 9 };
    static const ncclDataType_t types[] = {[DTYPE_F32] = ncclFloat32,
                                           [DTYPE_F64] = ncclFloat64,
                                           [DTYPE_BF16] = (ncclDataType_t)BFLOAT16,
                                           [DTYPE_I64] = ncclInt64};
    switch (call->kind) {
    case CALL_ALLREDUCE:
        return nccl->ncclAllReduce(call->in, call->out, call->size / dtype_size(call->dtype),
                                   types[call->dtype], call->dtype == DTYPE_I64 ? ncclMax : ncclSum,
                                   nccl->comm, stream);
    case CALL_ALLGATHER:
        return nccl->ncclAllGather(call->in, call->out, call->size, ncclUint8, nccl->comm, stream);
    case CALL_SEND:
        return nccl->ncclSend(call->in, call->size, ncclUint8, (int)call->peer, nccl->comm, stream);
    default:
        return nccl->ncclRecv(call->out, call->size, ncclUint8, (int)call->peer, nccl->comm,
                              stream);
    }
}

static bool is_failure(ncclResult_t result)
{
    return result != ncclSuccess && result != ncclInProgress;
}

enum nccl_status communicator_call(struct communicator *communicator,
                                   const struct collective_call *calls, size_t count,
                                   CUstream stream, struct error *error)
{
    ncclResult_t result = communicator->ncclGroupStart();
    if (is_failure(result))
        return judge(communicator, result, error);
    for (size_t i = 0; i < count && !is_failure(result); i++)
        result = enqueue_call(communicator, &calls[i], stream);
    ncclResult_t ended = communicator->ncclGroupEnd();
    return judge(communicator, is_failure(result) ? result : ended, error);
}

enum nccl_status communicator_poll(struct communicator *communicator, struct error *error)
{
    ncclResult_t state = ncclSuccess;
    ncclResult_t result = communicator->ncclCommGetAsyncError(communicator->comm, &state);
    return judge(communicator, result == ncclSuccess ? state : result, error);
}

/* Never ncclCommDestroy(), which waits for peers. */
void communicator_abort(struct communicator *communicator)
{
    if (communicator->comm != NULL)
        communicator->ncclCommAbort(communicator->comm);
    communicator->comm = NULL;
}
