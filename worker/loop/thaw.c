/* Frozen segments have no room in a contribution until a worker has a gradient for one. It then
 * asks for a new plan, under which every worker changes to the layout that has them all. */
#include "worker/loop/mode.h"

void loop_thaw(struct loop *loop)
{
    if (!loop->wants_thaw)
        loop_tell(loop, (struct message){.type = MSG_THAW});
    loop->wants_thaw = true;
}

bool loop_has_room_for(struct loop *loop, uint32_t segment)
{
    if (!loop->layout.spec->segments[segment].frozen)
        return true;
    loop_thaw(loop);
    return false;
}

bool loop_set_thawed(struct loop *loop, bool thawed)
{
    struct layout *layout = &loop->layout;
    if (thawed == loop_is_thawed(loop))
        return true;
    error_set(&loop->error, "out of memory while making room for the frozen tensors");
    if (loop->thawed_spec.segments == NULL) {
        struct spec spec = *loop->spec;
        if (!spec_thaw(&spec))
            return false;
        loop->thawed_spec = spec;
    }
    loop_forget_step(loop);
    struct gpu *gpu = layout->gpu;
    layout_clear(layout);
    bool ok = layout_init(layout, thawed ? &loop->thawed_spec : loop->spec);
    layout->gpu = gpu;
    return ok && (gpu == NULL ||
                  gpu_resize(gpu, layout->size, buckets_for(layout->spec, layout->offsets)));
}
