#include "broker/machine.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysinfo.h>

unsigned usable_cores(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? (unsigned)CPU_COUNT(&cores) : 1;
}

/* NEVER if there is no such file, or if it says "max". */
static uint64_t read_limit(const char *path)
{
    char text[32] = "";
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return NEVER;
    uint64_t limit = fgets(text, sizeof text, file) == NULL ? 0 : strtoull(text, NULL, 10);
    fclose(file);
    return limit == 0 ? NEVER : limit;
}

uint64_t usable_memory(void)
{
    struct sysinfo machine;
    if (sysinfo(&machine) != 0)
        return 0;
    uint64_t limit = min_u64(read_limit("/sys/fs/cgroup/memory.max"),
                             read_limit("/sys/fs/cgroup/memory/memory.limit_in_bytes"));
    return min_u64(limit, ((uint64_t)machine.totalram + machine.totalswap) * machine.mem_unit);
}
