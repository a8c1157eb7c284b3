#include "worker/loop/mode.h"
#include "worker/loop/node_sum.h"

static bool hand_in(struct loop *loop, struct contribution *part)
{
    struct device *device = loop->gpu.device;
    struct span data = {0};
    loop_await_gradients(loop);
    if (device == NULL)
        data = span_ref(part->data);
    else if (!pool_take(&loop->pool, part->data.size, &data, &loop->error))
        return !(loop->out_of_memory = true);
    else
        device->copy_to_host(device, data, span_bytes(part->data), 0);
    if (!gpu_has_failed(&loop->gpu))
        loop_tell(loop,
                  (struct message){MSG_CONTRIBUTE,
                                   .contribute = {loop->assign.state, loop->assign.plan,
                                                  part->slots, .early_send = part->early_send},
                                   .data = data, .rows = part->rows});
    span_drop(&data);
    part->is_nccl_ready = false;
    return !gpu_has_failed(&loop->gpu);
}

static bool take(struct loop *loop, const struct message *result)
{
    const struct layout *layout = &loop->layout;
    struct device *device = loop->gpu.device;
    struct span data = result->data;
    if (data.size != layout->size) {
        loop_broken(loop, "a result of another size than this worker's");
        return false;
    }
    if (device == NULL)
        span_ref(data);
    else if (gpu_take(&loop->gpu, &data))
        device->upload(device, span_bytes(data), result->data);
    else
        return false;
    loop->totals = (struct totals){data, span_ref(result->rows)};
    totals_use_host_copy(layout, &loop->totals, result->data);
    return true;
}

const struct node_sum sum_in_shared_memory = {hand_in, take};
