/* The life of a communicator: meeting its peers, progress in the background, and its abort. */
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "tests/gpu_double/nccl/internals.h"

#define ID_PREFIX "nccl-meeting-"

enum { LONGEST_JOIN_NS = 3000000, LONGEST_LAUNCH_NS = 200000, THREADS_POLL_US = 500000 };

/* Aborted ones stay, so that a stale handle is known for one. */
static _Atomic(ncclComm_t) communicators;
static char last_error[256];

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

bool fault_fires(const char *name, uint64_t number)
{
    bool fired = fires(name, number);
    if (fired)
        first_time("nccl-fault");
    return fired;
}

void set_last_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return last_error;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const texts[ncclNumResults] = {
        "no error",
        "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "internal error - please report this issue to the NCCL developers",
        "invalid argument (run with NCCL_DEBUG=WARN for details)",
        "invalid usage (run with NCCL_DEBUG=WARN for details)",
        "remote process exited or there was a network error",
        "NCCL operation in progress"};
    return result < ncclNumResults ? texts[result] : "unknown result code";
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = (int)setting("NCCL_VERSION", NCCL_VERSION_CODE);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    /* The name is at the end, so that an id which is cut short on its way names nothing. */
    memset(id, '/', sizeof *id);
    snprintf(id->internal + sizeof *id - sizeof ID_PREFIX - 16, sizeof ID_PREFIX + 16,
             ID_PREFIX "%08x%08x", random_below(UINT32_MAX), random_below(UINT32_MAX));
    int fd = bench_open(id->internal, O_RDWR | O_CREAT | O_EXCL);
    return fd >= 0 && close(fd) == 0 ? ncclSuccess : ncclSystemError;
}

static void join(ncclComm_t comm, const char *name, int gpu)
{
    struct meeting *meeting = comm->meeting;
    struct member *member = &meeting->members[comm->rank];
    const char *host = getenv("NCCL_HOSTID");
    uint32_t own = RANK_BIT(comm->rank);
    int size = 0;
    if (!atomic_compare_exchange_strong(&meeting->size, &size, comm->size) && size != comm->size)
        violation("mismatched sizes of a communicator: %d and %d", comm->size, size);
    if ((atomic_fetch_or(&meeting->claimed, own) & own) != 0)
        violation("two processes join a communicator as rank %d", comm->rank);
    member->gpu = gpu;
    member->pid = getpid();
    ncclGetVersion(&member->version);
    snprintf(member->host, sizeof member->host, "%s", host == NULL ? "" : host);
    /* Without a name, its pages go with the last of its processes. */
    if ((atomic_fetch_or(&meeting->joined, own) | own) == all_ranks(comm))
        bench_remove(name);
}

static struct meeting *open_meeting(const ncclUniqueId *id)
{
    bool named = id->internal[sizeof *id - 1] == '\0' && strstr(id->internal, ID_PREFIX) != NULL;
    int fd = named ? bench_open(id->internal, O_RDWR) : -1;
    if (fd < 0)
        violation("an id that is not from ncclGetUniqueId, or that has been used before");
    return bench_map(fd, sizeof(struct meeting));
}

static bool is_non_blocking(const ncclConfig_t *config)
{
    const char *overriding = getenv("NCCL_COMM_BLOCKING");
    return config != NULL && config->magic == ((ncclConfig_t)NCCL_CONFIG_INITIALIZER).magic &&
           config->blocking == 0 && (overriding == NULL || strcmp(overriding, "1") != 0);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    static _Atomic uint64_t inits;
    CUcontext context = NULL;
    int gpu = 0;
    CUresult status = double_current_gpu(&context, &gpu);
    if (context == NULL)
        violation("ncclCommInitRankConfig without a current context");
    if (!is_non_blocking(config))
        violation("a blocking communicator, in which a dead peer would hang the caller");
    if (size > MOST_RANKS)
        violation("the double has only %d ranks", MOST_RANKS);
    *made = NULL;
    if (rank < 0 || rank >= size)
        return ncclInvalidArgument;
    if (status != CUDA_SUCCESS)
        return ncclUnhandledCudaError;

    uint64_t number = ++inits;
    counter_add(COUNTER_INITS, 1);
    if (fault_fires("NCCL_KILL_IN_INIT", number))
        raise(SIGKILL);
    ncclComm_t comm = bench_allocate(sizeof *comm);
    *comm = (struct ncclComm){.rank = rank,
                              .size = size,
                              .context = context,
                              .meeting = open_meeting(&id),
                              .users = 1,
                              .due_ns = now_ns() + random_below(LONGEST_JOIN_NS),
                              .next = communicators};
    while (!atomic_compare_exchange_weak(&communicators, &comm->next, comm))
        continue;
    if (fault_fires("NCCL_FAIL_INIT", number)) {
        set_last_error("socketStartConnect: connection refused");
        comm->error = ncclSystemError;
    } else {
        join(comm, id.internal, gpu);
    }
    *made = comm;
    return ncclInProgress;
}

/* Whether `rank` finds fault with its peers. It says why only if that is this process. */
static bool refuses(ncclComm_t comm, int rank)
{
    const struct member *own = &comm->meeting->members[rank];
    for (int peer = 0; peer < comm->size; peer++) {
        const struct member *other = &comm->meeting->members[peer];
        bool shares = peer != rank && other->gpu == own->gpu && strcmp(other->host, own->host) == 0;
        if (!shares && other->version == own->version)
            continue;
        if (rank == comm->rank && shares)
            set_last_error("Duplicate GPU detected : rank %d and rank %d both on CUDA device %x",
                           rank, peer, own->gpu);
        else if (rank == comm->rank)
            set_last_error("Mismatched NCCL version detected : rank %d version %d rank %d version "
                           "%d",
                           peer, other->version, rank, own->version);
        return true;
    }
    return false;
}

/* Only a rank that refuses gets an error. The others go on waiting for it. */
static ncclResult_t poll_join(ncclComm_t comm)
{
    if (comm->meeting->joined != all_ranks(comm))
        return ncclInProgress;
    if (refuses(comm, comm->rank))
        return ncclInvalidUsage;
    for (int rank = 0; rank < comm->size; rank++)
        if (refuses(comm, rank))
            return ncclInProgress;
    return comm->meeting->left_early == 0 ? ncclSuccess : ncclInProgress;
}

/* NCCL connects two ranks when they first need it, and so that launch waits for the peer's. */
static ncclResult_t poll_launch(ncclComm_t comm)
{
    for (int peer = 0; peer < comm->size; peer++)
        if ((comm->awaited & RANK_BIT(peer)) != 0 && !comm->meeting->wires[peer][comm->rank].opened)
            return ncclInProgress;
    double_end_launch(comm->stream);
    return ncclSuccess;
}

ncclResult_t comm_follow_launch(ncclComm_t comm, uint32_t peers)
{
    bool connected = true;
    for (int peer = 0; peer < comm->size; peer++)
        if ((peers & RANK_BIT(peer)) != 0)
            connected &= atomic_exchange(&comm->meeting->wires[comm->rank][peer].opened, true);
    comm->awaited = peers;
    if (connected && random_below(4) == 0 && poll_launch(comm) == ncclSuccess)
        return ncclSuccess;
    comm->phase = PHASE_LAUNCHING;
    comm->due_ns = now_ns() + random_below(LONGEST_LAUNCH_NS);
    return ncclInProgress;
}

static void require_alive(ncclComm_t comm, const char *call)
{
    ncclComm_t known = communicators;
    while (known != NULL && known != comm)
        known = known->next;
    if (known == NULL || known->phase == PHASE_ABORTED)
        violation("%s on a communicator that does not exist", call);
}

void comm_require_ready(ncclComm_t comm, const char *call)
{
    require_alive(comm, call);
    if (comm->phase != PHASE_READY)
        violation("%s on a communicator that %s", call,
                  comm->phase == PHASE_FAILED ? "has failed" : "is in progress");
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    require_alive(comm, "ncclCommGetAsyncError");
    *state = comm->error;
    if (*state == ncclSuccess && comm->phase != PHASE_READY) {
        if (now_ns() < comm->due_ns)
            *state = ncclInProgress;
        else
            *state = comm->phase == PHASE_JOINING ? poll_join(comm) : poll_launch(comm);
    }
    if (*state == ncclSuccess) {
        comm->phase = PHASE_READY;
    } else if (*state != ncclInProgress) {
        comm->phase = PHASE_FAILED;
        comm->error = *state;
    }
    return ncclSuccess;
}

void comm_release(ncclComm_t comm)
{
    if (atomic_fetch_sub(&comm->users, 1) == 1)
        munmap(comm->meeting, sizeof *comm->meeting);
}

static void await_peers(const struct meeting *meeting)
{
    for (int peer = 0; peer < MOST_RANKS; peer++)
        while ((meeting->joined & ~meeting->aborting & RANK_BIT(peer)) != 0 &&
               kill(meeting->members[peer].pid, 0) == 0)
            usleep(2000);
}

/* Like NCCL, it tells the kernels to end, and then waits for its threads. It does not wait for the
 * stream, on which aborted groups go on to write their garbage. */
ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    static _Atomic uint64_t aborts;
    if (comm == NULL)
        return ncclSuccess;
    require_alive(comm, "ncclCommAbort");
    counter_add(COUNTER_ABORTS, 1);
    comm->meeting->aborting |= RANK_BIT(comm->rank);
    if (fires("NCCL_HANG_IN_ABORT", ++aborts))
        for (first_time("aborting");;)
            pause();
    if (comm->phase == PHASE_JOINING)
        comm->meeting->left_early |= RANK_BIT(comm->rank);
    if (comm->stream != NULL)
        double_end_launch(comm->stream);
    comm->phase = PHASE_ABORTED;
    comm->aborted = true;
    wires_ring(comm, comm->rank);
    usleep(THREADS_POLL_US);
    if (setting("NCCL_ABORT_WAITS", 0) != 0)
        await_peers(comm->meeting);
    comm_release(comm);
    return ncclSuccess;
}
