/* Trials of NCCL's double. Where ranks must differ to be wrong, it is rank 1 that does. */
#include <dlfcn.h>
#include <string.h>

#include "tests/gpu_double/programs/misuse.h"

static struct communicator nccl;

static void begin_join(int blocking)
{
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id;
    EXPECT(library != NULL);
#define FIND(name) EXPECT(FIND_CALL(&nccl, library, name));
    NCCL_CALLS(FIND)
    config.blocking = blocking;
    if (own_rank() == 0)
        OK(nccl.ncclGetUniqueId(&id));
    share_id((uint8_t *)id.internal, 0);
    EXPECT(nccl.ncclCommInitRankConfig(&nccl.comm, rank_count(), id, own_rank(), &config) ==
           ncclInProgress);
}

static ncclResult_t state(void)
{
    ncclResult_t result = ncclSuccess;
    OK(nccl.ncclCommGetAsyncError(nccl.comm, &result));
    return result;
}

static ncclResult_t settle(ncclResult_t result)
{
    while (result == ncclInProgress && (result = state()) == ncclInProgress)
        rest();
    return result;
}

static void join(void)
{
    begin_join(0);
    OK(settle(ncclInProgress));
}

/* From kit.a to kit.b. */
static ncclResult_t reduce(size_t count, ncclDataType_t type, ncclRedOp_t op)
{
    return nccl.ncclAllReduce(pointer(kit.a), pointer(kit.b), count, type, op, nccl.comm, kit.one);
}

static ncclResult_t take_maximum(void)
{
    return reduce(SIZE / sizeof(int64_t), ncclInt64, ncclMax);
}

/* After this first group, a launch no longer waits for the peers. */
static void connect_ranks(void)
{
    join();
    fill(kit.a, (uint64_t)own_rank(), kit.one);
    OK(settle(take_maximum()));
    EXPECT(download(kit.b, kit.one) == (uint64_t)rank_count() - 1);
}

static bool deviates(bool wrong)
{
    return wrong && own_rank() == 1;
}

static void complete(ncclResult_t result)
{
    OK(settle(result));
    finish(kit.one);
}

static void blocking(bool wrong)
{
    begin_join(wrong);
}

static void call_while_joining(bool wrong)
{
    begin_join(0);
    if (!wrong)
        OK(settle(ncclInProgress));
    complete(take_maximum());
}

static void call_while_launching(bool wrong)
{
    join();
    EXPECT(take_maximum() == ncclInProgress);
    if (!wrong)
        OK(settle(ncclInProgress));
    complete(take_maximum());
}

static void record_while_launching(bool wrong)
{
    join();
    EXPECT(take_maximum() == ncclInProgress);
    finish(wrong ? kit.one : kit.two);
}

static void call_after_abort(bool wrong)
{
    join();
    if (wrong)
        OK(nccl.ncclCommAbort(nccl.comm));
    OK(state());
}

static void host_buffer(bool wrong)
{
    join();
    complete(nccl.ncclAllGather(wrong ? kit.pinned : pointer(kit.a), pointer(kit.b), 8, ncclUint8,
                                nccl.comm, kit.one));
}

static void shifted_in_place(bool wrong)
{
    join();
    complete(nccl.ncclAllGather(pointer(kit.a + wrong), pointer(kit.a), 8, ncclUint8, nccl.comm,
                                kit.one));
}

static void unordered_input(bool wrong)
{
    join();
    fill(kit.a, 7, wrong ? kit.two : kit.one);
    complete(take_maximum());
}

static void other_count(bool wrong)
{
    join();
    complete(reduce(8 + deviates(wrong), ncclFloat32, ncclSum));
}

static void other_type(bool wrong)
{
    join();
    complete(reduce(8, deviates(wrong) ? ncclFloat64 : ncclFloat32, ncclSum));
}

static void other_op(bool wrong)
{
    join();
    complete(reduce(8, ncclFloat32, deviates(wrong) ? ncclMax : ncclSum));
}

static void other_kind(bool wrong)
{
    join();
    complete(deviates(wrong) ? nccl.ncclAllGather(pointer(kit.a), pointer(kit.b), 8, ncclFloat32,
                                                  nccl.comm, kit.one)
                             : reduce(8, ncclFloat32, ncclSum));
}

/* Each of two ranks sends 8 bytes, and receives `size` if that is any. */
static void swap(size_t size)
{
    int peer = 1 - own_rank();
    join();
    OK(nccl.ncclGroupStart());
    OK(nccl.ncclSend(pointer(kit.a), 8, ncclUint8, peer, nccl.comm, kit.one));
    if (size > 0)
        OK(nccl.ncclRecv(pointer(kit.b), size, ncclUint8, peer, nccl.comm, kit.one));
    complete(nccl.ncclGroupEnd());
}

static void other_receive(bool wrong)
{
    swap(8 + deviates(wrong));
}

static void missing_receive(bool wrong)
{
    swap(deviates(wrong) ? 0 : 8);
}

static void expect_silence(void)
{
    OK(cu.cuEventRecord(kit.event, kit.one));
    for (int i = 0; i < 20; i++, rest())
        EXPECT(state() == ncclSuccess && cu.cuEventQuery(kit.event) == CUDA_ERROR_NOT_READY);
}

/* Rank 0's copies wait behind a group, for which rank 1 is late. */
static void late_copies(bool wrong)
{
    (void)wrong;
    connect_ranks();
    if (own_rank() == 1)
        await_file("queued-w0");
    OK(settle(take_maximum()));
    if (own_rank() == 0) {
        memset(kit.pinned, 0, SIZE);
        OK(cu.cuMemcpyHtoDAsync(kit.a, kit.pinned, 1, kit.one));
        OK(cu.cuMemcpyDtoHAsync(kit.pinned + 1, kit.a, 1, kit.one));
        expect_silence();
        kit.pinned[0] = 7;
        EXPECT(kit.pinned[1] == 0);
        first_time("queued");
    }
    finish(kit.one);
    EXPECT(own_rank() == 1 || kit.pinned[1] == 7);
}

/* The rest need a cue for rank 1's second group. */

static void silent_hang(bool wrong)
{
    (void)wrong;
    connect_ranks();
    OK(settle(take_maximum()));
    await_file("nccl-fault-w1");
    expect_silence();
    OK(nccl.ncclCommAbort(nccl.comm));
    EXPECT(download(kit.b, kit.one) >= (uint64_t)rank_count());
}

static void free_behind_group(bool wrong)
{
    (void)wrong;
    connect_ranks();
    OK(settle(take_maximum()));
    OK(cu.cuMemFree(kit.a));
    first_time("freed");
    EXPECT(download(kit.b, kit.one) == (uint64_t)rank_count() - 1);
}

static void false_success(bool wrong)
{
    (void)wrong;
    connect_ranks();
    ncclResult_t result = settle(take_maximum());
    if (own_rank() == 1) {
        for (; result == ncclSuccess; result = state())
            rest();
        EXPECT(result == ncclSystemError);
        OK(nccl.ncclCommAbort(nccl.comm));
    }
    EXPECT(download(kit.b, kit.one) >= (uint64_t)rank_count());
    EXPECT(own_rank() == 1 || state() == ncclSuccess);
}

/* With a cue for rank 1's init instead. */
static void lonely_join(bool wrong)
{
    (void)wrong;
    begin_join(0);
    await_file("nccl-fault-w1");
    for (int i = 0; i < 20; i++, rest())
        EXPECT(state() == (own_rank() == 1 ? ncclSystemError : ncclInProgress));
    OK(nccl.ncclCommAbort(nccl.comm));
}

const struct trial nccl_trials[] = {
    {"blocking", blocking},
    {"call_while_joining", call_while_joining},
    {"call_while_launching", call_while_launching},
    {"record_while_launching", record_while_launching},
    {"call_after_abort", call_after_abort},
    {"host_buffer", host_buffer},
    {"shifted_in_place", shifted_in_place},
    {"unordered_input", unordered_input},
    {"other_count", other_count},
    {"other_type", other_type},
    {"other_op", other_op},
    {"other_kind", other_kind},
    {"other_receive", other_receive},
    {"missing_receive", missing_receive},
    {"late_copies", late_copies},
    {"silent_hang", silent_hang},
    {"free_behind_group", free_behind_group},
    {"false_success", false_success},
    {"lonely_join", lonely_join},
    {NULL},
};
