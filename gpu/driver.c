#include "gpu/driver.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "common/util/text.h"

struct strbuf driver_describe(const struct driver *driver, CUresult result)
{
    const char *name = NULL;
    const char *words = NULL;
    struct strbuf text;
    driver->cuGetErrorName(result, &name);
    driver->cuGetErrorString(result, &words);
    if (name != NULL && words != NULL)
        strbuf_set(&text, "%s (%s)", words, name);
    else
        strbuf_set(&text, "CUDA error %d", (int)result);
    return text;
}

static bool find_calls(struct driver *driver, void *library)
{
    bool found = true;
#define FIND(name) found = found && FIND_CALL(driver, library, name);
    DRIVER_CALLS(FIND)
#undef FIND
    return found;
}

static bool explain_absence(int ordinal, int count, struct error *error)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (count == 0)
        error_set(error, "there is no GPU: the NVIDIA driver finds none");
    else
        error_set(error, "there is no GPU %d: the NVIDIA driver finds %d GPU%s, numbered from 0",
                  ordinal, count, plural((unsigned)count));
    if (visible == NULL)
        return FAIL(error, "%s; `nvidia-smi -L` lists them", error->text);
    return FAIL(error, "%s; only those in CUDA_VISIBLE_DEVICES count, which is '%s'", error->text,
                visible);
}

bool driver_open(struct driver *driver, struct error *error)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == NULL)
        return FAIL(error,
                    "there is no NVIDIA driver (%s); install it, or start the container with "
                    "access to GPUs",
                    dlerror());
    if (!find_calls(driver, library))
        return FAIL(error, "the NVIDIA driver is too old (%s); upgrade it", dlerror());
    CUresult result = driver->cuInit(0);
    if (result == CUDA_ERROR_NO_DEVICE)
        return explain_absence(0, 0, error);
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return FAIL(error, "there is no NVIDIA driver, only the toolkit's stub of libcuda.so.1; "
                           "install the driver, and take the stubs out of LD_LIBRARY_PATH");
    return result == CUDA_SUCCESS ||
           FAIL(error, "the NVIDIA driver does not start: %s; check that `nvidia-smi` works",
                driver_describe(driver, result).text);
}

int driver_count(const struct driver *driver, int ordinal, struct error *error)
{
    int count = 0;
    if (driver->cuDeviceGetCount(&count) != CUDA_SUCCESS)
        count = 0;
    return ordinal < count ? count : explain_absence(ordinal, count, error);
}
