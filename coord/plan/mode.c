#include "coord/plan/mode.h"

#include "coord/job/kind.h"

const struct mode_ops *mode_of_job(const struct coord *coord)
{
    return kind_of_job(coord)->async ? &mode_ps : &mode_sync;
}
