/* device.h, for a build without CUDA. */
#include "gpu/device.h"

int device_count(int ordinal, struct error *error)
{
    (void)ordinal;
    return FAIL(error, "this Paceline was built without CUDA; build it again where `nvcc` is on "
                       "the PATH and nccl.h is installed, and run it where there is an NVIDIA "
                       "driver");
}

int device_nccl_version(struct error *error)
{
    return device_count(0, error);
}

struct device *device_open(int ordinal, struct error *error)
{
    device_count(ordinal, error);
    return NULL;
}

void device_close(struct device *device)
{
    (void)device;
}

void device_set_stream(struct device *device, void *stream)
{
    (void)device;
    (void)stream;
}

void device_trim(struct device *device)
{
    (void)device;
}
