#include "cli/gpus.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gpu/device.h"

/* A driver that starts many GPUs takes a while, and one with a faulty GPU can take for ever. */
enum { DRIVER_MS = 120000 };

static bool parse(const char *text, struct gpus *gpus, struct error *error)
{
    for (const char *at = text; isdigit((unsigned char)*at) && gpus->items_count < MAX_GPUS;) {
        char *end;
        unsigned long number = strtoul(at, &end, 10);
        if (number >= MAX_GPUS || (*end != ',' && *end != '\0'))
            break;
        gpus->items[gpus->items_count++] = (uint32_t)number;
        if (*end == '\0')
            return true;
        at = end + 1;
    }
    return FAIL(error, "--gpus: '%s' is neither all nor a list of GPUs' numbers, such as 0,1",
                text);
}

/* In a child, since the driver would keep its threads and memory in a process that needs none. */
struct gpu_inventory gpus_count(int highest, bool with_nccl)
{
    struct gpu_inventory inventory = {0};
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0) {
        error_set(&inventory.error, "cannot look for GPUs: %s", strerror(errno));
        return inventory;
    }
    if (child == 0) {
        inventory.count = device_count(highest, &inventory.error);
        if (inventory.count > 0 && with_nccl)
            inventory.nccl = device_nccl_version(&inventory.error);
        _exit(write(ends[1], &inventory, sizeof inventory) != sizeof inventory);
    }
    close(ends[1]);
    bool answered = poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, DRIVER_MS) > 0;
    if (!answered || read(ends[0], &inventory, sizeof inventory) != sizeof inventory)
        error_set(&inventory.error, "the NVIDIA driver %s; check that `nvidia-smi` works",
                  answered ? "has crashed" : "does not answer");
    close(ends[0]);
    if (!answered)
        kill(child, SIGKILL);
    waitpid(child, NULL, answered ? 0 : WNOHANG);
    return inventory;
}

int gpus_find(const struct options *options, struct gpus *gpus, struct error *error)
{
    uint32_t highest = 0;
    gpus->items_count = 0;
    if (options->gpus == NULL)
        return 0;
    bool all = strcmp(options->gpus, "all") == 0;
    if (!all && !parse(options->gpus, gpus, error))
        return EXIT_USAGE;
    /* `paceline run` has looked. */
    if (options->supervised && !all)
        return 0;
    for (uint32_t i = 0; i < gpus->items_count; i++)
        highest = (uint32_t)max_u64(highest, gpus->items[i]);
    struct gpu_inventory inventory = gpus_count((int)highest, false);
    for (; all && gpus->items_count < min_u64((uint64_t)inventory.count, MAX_GPUS);
         gpus->items_count++)
        gpus->items[gpus->items_count] = gpus->items_count;
    error_set(error, "--gpus %s: %s", options->gpus, inventory.error.text);
    return inventory.count > 0 ? 0 : EXIT_FAILED;
}
