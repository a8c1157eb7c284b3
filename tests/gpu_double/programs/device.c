/* One rank that drives the product's `struct device`: a round of every call, an abort, and another
 * round on a new communicator. It prints a checksum of its sums, or why it cannot join. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/gpu_double/programs/ranks.h"

static struct device *device;
static size_t count;
static float *host;
static struct buffer *own, *sums, *gathered, *flag;

static float value_of(int rank, size_t i)
{
    return (float)(rank + 1) / (float)(3 + i % 1001);
}

static enum nccl_status settle(enum nccl_status nccl_status)
{
    while (nccl_status == NCCL_STATUS_BUSY &&
           (nccl_status = device->poll(device)) == NCCL_STATUS_BUSY)
        rest();
    return nccl_status;
}

static bool join(int number)
{
    uint8_t id[COMMUNICATOR_ID_SIZE] = {0};
    if (own_rank() != 0)
        share_id(id, number);
    enum nccl_status nccl_status =
        device->join(device, id, (uint32_t)own_rank(), (uint32_t)rank_count());
    if (own_rank() == 0)
        share_id(id, number);
    nccl_status = settle(nccl_status);
    if (nccl_status != NCCL_STATUS_DONE)
        printf("%s: %s\n", nccl_status == NCCL_STATUS_FATAL ? "hopeless" : "failed",
               device->problem.text);
    return nccl_status == NCCL_STATUS_DONE;
}

static void communicate(const struct collective_call *calls, size_t call_count)
{
    EXPECT(settle(device->communicate(device, calls, call_count)) == NCCL_STATUS_DONE);
}

static void expect_values(const float *values, int rank)
{
    for (size_t i = 0; i < count; i++)
        EXPECT(values[i] == value_of(rank, i));
}

static void add_up(void)
{
    uint64_t checksum = 0;
    size_t reordered = 0;
    int ranks = rank_count();
    device->run(device, KERNEL_WIDEN,
                (struct kernel_call){sums->bytes, own->bytes, count, DTYPE_F32, 2,
                                     .not_finite = (unsigned long long *)flag->bytes});
    communicate(
        &(struct collective_call){CALL_ALLREDUCE, sums->bytes, sums->bytes, sums->size, DTYPE_F32},
        1);
    device->run(device, KERNEL_NARROW,
                (struct kernel_call){sums->bytes, sums->bytes, count, DTYPE_F32, 2});
    device->copy(device, host, sums->bytes, sums->size);
    for (size_t i = 0; i < count; i++) {
        float in_order = 0;
        for (int rank = 0; rank < ranks; rank++)
            in_order += value_of(rank, i);
        EXPECT(host[i] > in_order * 0.9999F && host[i] < in_order * 1.0001F);
        reordered += host[i] != in_order;
        checksum = checksum * 31 + (uint64_t)(host[i] * 0x1p40F);
    }
    EXPECT(ranks < 3 || reordered > 0);
    printf("%" PRIx64 "\n", checksum);
}

static void gather_and_pass_on(void)
{
    int before = (own_rank() + rank_count() - 1) % rank_count();
    uint8_t *part = gathered->bytes + (size_t)own_rank() * own->size;
    struct collective_call calls[] = {
        {CALL_RECEIVE, sums->bytes, NULL, own->size, .peer = (uint32_t)before},
        {CALL_ALLGATHER, gathered->bytes, part, own->size},
        {CALL_SEND, NULL, own->bytes, own->size,
         .peer = (uint32_t)((own_rank() + 1) % rank_count())},
    };
    device->copy(device, part, own->bytes, own->size);
    communicate(calls, COUNT_OF(calls));
    device->copy(device, host, sums->bytes, own->size);
    expect_values(host, before);
    for (int rank = 0; rank < rank_count(); rank++) {
        device->copy(device, host, gathered->bytes + (size_t)rank * own->size, own->size);
        expect_values(host, rank);
    }
}

/* Out into a shared buffer, and back through the read-only view that another process would have. */
static void pass_through_shared_memory(void)
{
    struct error error;
    struct buffer *shared = buffer_new_shared(own->size, &error);
    EXPECT(shared != NULL);
    struct buffer *view = buffer_map(dup(shared->fd), &error);
    EXPECT(view != NULL);
    device->copy_to_host(device, (struct span){shared, 0, own->size}, own->bytes, 0);
    expect_values((const float *)shared->bytes, own_rank());
    device->upload(device, sums->bytes, (struct span){view, 0, own->size});
    device->copy(device, host, sums->bytes, own->size);
    expect_values(host, own_rank());
    shared->retired = true;
    device_trim(device);
    buffer_unref(shared);
    buffer_unref(view);
}

/* With a cue for rank 1's first group, which then never finishes. */
static void give_up_on_a_group(void)
{
    struct collective_call call = {CALL_ALLREDUCE, sums->bytes, own->bytes, own->size, DTYPE_F32};
    EXPECT(join(2));
    EXPECT(device->communicate(device, &call, 1) == NCCL_STATUS_BUSY);
    for (; !file_exists("nccl-fault-w1"); rest())
        EXPECT(device->poll(device) == NCCL_STATUS_BUSY);
    device->abort(device);
}

int main(void)
{
    struct error error;
    int rank = own_rank();
    count = setting("COUNT", 10007);
    size_t size = count * sizeof *host;
    device = device_open((int)setting("ORDINAL", (uint64_t)rank), &error);
    host = bench_allocate(size);
    EXPECT(device != NULL);
    own = device->allocate(device, size);
    sums = device->allocate(device, size);
    gathered = device->allocate(device, size * (size_t)rank_count());
    flag = device->allocate(device, sizeof(uint64_t));
    EXPECT(!device->failed);
    for (size_t i = 0; i < count; i++)
        host[i] = value_of(rank, i);
    device->copy(device, own->bytes, host, size);
    if (setting("GIVE_UP", 0) != 0)
        give_up_on_a_group();
    for (int round = 0; round < 2 && join(round); round++) {
        add_up();
        gather_and_pass_on();
        pass_through_shared_memory();
        device->abort(device);
    }
    EXPECT(!device->failed);
    buffer_unref(own);
    buffer_unref(sums);
    buffer_unref(gathered);
    buffer_unref(flag);
    device_close(device);
    free(host);
    return 0;
}
