#include "common/os/limits.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util/path.h"

/* A cgroup's folder. Its first `top` bytes name the highest one that this process can see. */
struct cgroup {
    struct path folder; /* Empty if there is none. */
    size_t top;
    bool unified; /* Version 2. */
};

/* These are found once, since the mount table can be long. Their limits may change, and are read
 * each time. */
static struct cgroup own_cpu, own_memory;
static pthread_once_t own_found = PTHREAD_ONCE_INIT;

static bool is_listed(const char *word, const char *list)
{
    return strstr(path_format(",%s,", list).text, path_format(",%s,", word).text) != NULL;
}

/* The table of mounts has a space or a backslash as a backslash and three octal digits. */
static char *unescape(char *text)
{
    char *to = text;
    for (const char *at = text; *at != '\0'; at++) {
        bool escaped = at[0] == '\\' && strspn(at + 1, "01234567") >= 3;
        *to++ = (char)(escaped ? (at[1] - '0') * 64 + (at[2] - '0') * 8 + (at[3] - '0') : at[0]);
        at += escaped ? 3 : 0;
    }
    *to = '\0';
    return text;
}

/* The line is "ID PARENT DEVICE ROOT POINT ... - TYPE SOURCE OPTIONS". A container's mount has its
 * own cgroup as the root. */
static void try_mount(struct cgroup *cgroup, const char *controller, const char *name, char *line)
{
    const char *type = strstr(line, cgroup->unified ? " - cgroup2 " : " - cgroup ");
    if (type == NULL || (!cgroup->unified && !is_listed(controller, strrchr(type, ' ') + 1)))
        return;
    char *fields[5];
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if ((fields[i] = strsep(&line, " ")) == NULL)
            return;
    const char *root = unescape(fields[3]);
    const char *point = unescape(fields[4]);
    size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(name, root, length) != 0 || (name[length] != '/' && name[length] != '\0'))
        return;
    cgroup->folder = path_format("%s%s", point, strcmp(name, "/") == 0 ? "" : name + length);
    cgroup->top = strlen(point);
}

/* Reads a line without its newline. False at the end, or if there is no file. */
static bool next_line(FILE *file, char **line, size_t *capacity)
{
    if (file == NULL || getline(line, capacity, file) < 0)
        return false;
    (*line)[strcspn(*line, "\n")] = '\0';
    return true;
}

/* Each line is "ID:CONTROLLERS:NAME". Version 2 lists none, and has those that version 1 lacks. */
static struct cgroup find_cgroup(const char *controller)
{
    struct cgroup cgroup = {.unified = true};
    struct path name = {""};
    char *line = NULL;
    size_t capacity = 0;
    FILE *file = fopen("/proc/self/cgroup", "re");
    while (cgroup.unified && next_line(file, &line, &capacity)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest != NULL && (controllers[0] == '\0' || is_listed(controller, controllers))) {
            name = path_format("%s", rest);
            cgroup.unified = controllers[0] == '\0';
        }
    }
    if (file != NULL)
        fclose(file);
    /* A later mount may hide an earlier one. */
    file = name.text[0] == '\0' ? NULL : fopen("/proc/self/mountinfo", "re");
    while (next_line(file, &line, &capacity))
        try_mount(&cgroup, controller, name.text, line);
    if (file != NULL)
        fclose(file);
    free(line);
    return cgroup;
}

static void find_own(void)
{
    own_cpu = find_cgroup("cpu");
    own_memory = find_cgroup("memory");
}

static bool exists(const struct cgroup *cgroup)
{
    return cgroup->folder.text[0] != '\0';
}

static void go_up(struct cgroup *cgroup)
{
    char *slash = strrchr(cgroup->folder.text + cgroup->top, '/');
    *(slash == NULL ? cgroup->folder.text : slash) = '\0';
}

/* A small kernel file. The text starts with a newline, so that each line follows one. That is all
 * it has if the file cannot be read. */
struct kernel_file {
    char text[8192];
};

static struct kernel_file read_kernel_file(const char *folder, const char *name)
{
    struct kernel_file kernel_file = {"\n"};
    int fd = open(path_format("%s/%s", folder, name).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return kernel_file;
    if (read(fd, kernel_file.text + 1, sizeof kernel_file.text - 2) < 0)
        kernel_file.text[1] = '\0';
    close(fd);
    return kernel_file;
}

/* The number after `label`, or `otherwise` if there is none. "max" and -1 are none. */
static uint64_t number_after(const struct kernel_file *kernel_file, const char *label,
                             uint64_t otherwise)
{
    char *end;
    const char *at = strstr(kernel_file->text, label);
    if (at == NULL)
        return otherwise;
    long long number = strtoll(at + strlen(label), &end, 10);
    return end == at + strlen(label) || number < 0 ? otherwise : (uint64_t)number;
}

static uint64_t read_number(const struct cgroup *cgroup, const char *name, uint64_t otherwise)
{
    struct kernel_file kernel_file = read_kernel_file(cgroup->folder.text, name);
    return number_after(&kernel_file, "\n", otherwise);
}

static uint64_t cores_of(const struct cgroup *cgroup)
{
    struct kernel_file kernel_file =
        read_kernel_file(cgroup->folder.text, cgroup->unified ? "cpu.max" : "cpu.cfs_quota_us");
    uint64_t quota = number_after(&kernel_file, "\n", NEVER);
    uint64_t period = cgroup->unified ? number_after(&kernel_file, " ", 0)
                                      : read_number(cgroup, "cpu.cfs_period_us", 0);
    return quota == NEVER || period == 0 ? NEVER : divide_up(quota, period);
}

unsigned usable_cores(void)
{
    cpu_set_t allowed[8]; /* One set has room for only 1,024 cores. */
    uint64_t cores = sched_getaffinity(0, sizeof allowed, allowed) == 0
                         ? (uint64_t)CPU_COUNT_S(sizeof allowed, allowed)
                         : 1;
    pthread_once(&own_found, find_own);
    for (struct cgroup cgroup = own_cpu; exists(&cgroup); go_up(&cgroup))
        cores = min_u64(cores, cores_of(&cgroup));
    return (unsigned)max_u64(cores, 1);
}

/* Version 2 limits the swap by itself, and version 1 its sum with the memory. */
struct memory {
    uint64_t ram, swap, both;
};

/* What is allowed, and how much of that is not yet taken. */
struct budget {
    struct memory whole, left;
};

static void lower(uint64_t *whole, uint64_t *left, uint64_t limit, uint64_t used, uint64_t cache)
{
    uint64_t taken = used - min_u64(used, cache);
    *whole = min_u64(*whole, limit);
    if (limit != NEVER)
        *left = min_u64(*left, limit - min_u64(limit, taken));
}

/* Shared memory is on neither list of file pages, though it counts as "file" and as "cache". */
static void apply_version_2(struct budget *budget, const struct cgroup *cgroup)
{
    uint64_t limit = read_number(cgroup, "memory.max", NEVER);
    if (limit != NEVER) {
        struct kernel_file stat = read_kernel_file(cgroup->folder.text, "memory.stat");
        lower(
            &budget->whole.ram, &budget->left.ram, limit, read_number(cgroup, "memory.current", 0),
            number_after(&stat, "\nactive_file ", 0) + number_after(&stat, "\ninactive_file ", 0) +
                number_after(&stat, "\nslab_reclaimable ", 0));
    }
    if (budget->whole.swap > 0)
        lower(&budget->whole.swap, &budget->left.swap,
              read_number(cgroup, "memory.swap.max", NEVER),
              read_number(cgroup, "memory.swap.current", 0), 0);
}

/* The process's own cgroup also knows the limits of ancestors that are out of sight. */
static void apply_version_1(struct budget *budget, const struct cgroup *cgroup, bool own)
{
    uint64_t ram = read_number(cgroup, "memory.limit_in_bytes", NEVER);
    if (!own && ram > MAX_BYTES)
        return;
    struct kernel_file stat = read_kernel_file(cgroup->folder.text, "memory.stat");
    uint64_t cache = number_after(&stat, "\ntotal_active_file ", 0) +
                     number_after(&stat, "\ntotal_inactive_file ", 0);
    lower(&budget->whole.ram, &budget->left.ram,
          number_after(&stat, "\nhierarchical_memory_limit ", ram),
          read_number(cgroup, "memory.usage_in_bytes", 0), cache);
    lower(&budget->whole.both, &budget->left.both,
          number_after(&stat, "\nhierarchical_memsw_limit ", NEVER),
          read_number(cgroup, "memory.memsw.usage_in_bytes", 0), cache);
    if (own && read_number(cgroup, "memory.swappiness", NEVER) == 0)
        budget->whole.swap = budget->left.swap = 0;
}

static uint64_t kib_after(const struct kernel_file *kernel_file, const char *label,
                          uint64_t otherwise)
{
    uint64_t kib = number_after(kernel_file, label, NEVER);
    return kib == NEVER ? otherwise : kib * KIB;
}

static struct budget read_budget(void)
{
    struct kernel_file info = read_kernel_file("/proc", "meminfo");
    struct budget budget = {
        {kib_after(&info, "\nMemTotal:", NEVER), kib_after(&info, "\nSwapTotal:", 0), NEVER},
        {kib_after(&info, "\nMemAvailable:", NEVER), kib_after(&info, "\nSwapFree:", 0), NEVER}};
    pthread_once(&own_found, find_own);
    bool own = true;
    for (struct cgroup cgroup = own_memory; exists(&cgroup); go_up(&cgroup), own = false) {
        if (cgroup.unified)
            apply_version_2(&budget, &cgroup);
        else
            apply_version_1(&budget, &cgroup, own);
    }
    return budget;
}

static uint64_t bytes_of(struct memory memory)
{
    return min_u64(memory.ram == NEVER ? NEVER : memory.ram + memory.swap, memory.both);
}

uint64_t usable_memory(void)
{
    uint64_t bytes = bytes_of(read_budget().whole);
    return bytes == NEVER ? 0 : bytes;
}

uint64_t machine_memory_available(void)
{
    return bytes_of(read_budget().left);
}
