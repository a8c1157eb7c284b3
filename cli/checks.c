#include "cli/checks.h"

#include <errno.h>
#include <libgen.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <zmq.h>

#include "cli/gpus.h"
#include "common/os/folder.h"
#include "common/os/limits.h"
#include "common/proto/message.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "worker/paceline.h"

#define GIB ((double)(1024 * MIB))

/* Each peer takes six descriptors, and each worker and each lent buffer one or more. */
enum { ENOUGH_FILES = 8192, ENOUGH_PROCESSES = 512 };

void checks_add(struct checks *checks, const char *verdict, const char *format, ...)
{
    struct sanitized line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.text, sizeof line.text, format, arguments);
    va_end(arguments);
    text_sanitize(line.text, true);
    printf("%s%s\n", verdict, line.text);
    fflush(stdout);
    checks->problems += strcmp(verdict, FINDING_PROBLEM) == 0;
}

void checks_pass_on(struct checks *checks, const char *lines)
{
    for (const char *at = lines; (at = strstr(at, FINDING_PROBLEM)) != NULL; at++)
        checks->problems++;
    char *copy = xformat("%s", lines);
    text_sanitize(copy, true);
    fputs(copy, stdout);
    free(copy);
    fflush(stdout);
}

static void check_versions(struct checks *checks)
{
    struct utsname system;
    int zmq[3];
    uname(&system);
    zmq_version(&zmq[0], &zmq[1], &zmq[2]);
    checks_add(checks, FINDING_OK,
               "Paceline " PACE_VERSION " (protocol %d), libzmq %d.%d.%d, Linux %s on %s",
               WIRE_VERSION, zmq[0], zmq[1], zmq[2], system.release, system.machine);
    if (!zmq_has("curve"))
        checks_add(checks, FINDING_PROBLEM,
                   "this libzmq has no CURVE, which keys need; install one that has");
}

static void check_limits(struct checks *checks)
{
    struct rlimit files = {0};
    struct rlimit processes = {0};
    struct error error;
    getrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_NPROC, &processes);
    uint64_t memory = usable_memory();
    checks_add(checks, FINDING_OK,
               "%u core%s and %.1f GiB of memory to use, of which %.1f are free", usable_cores(),
               plural(usable_cores()), (double)memory / GIB,
               (double)min_u64(memory, machine_memory_available()) / GIB);
    if (files.rlim_max < ENOUGH_FILES)
        checks_add(checks, FINDING_PROBLEM,
                   "at most %" PRIu64 " files can be open; raise the hard limit to %d or more, "
                   "with `ulimit -Hn` or Docker's --ulimit nofile",
                   (uint64_t)files.rlim_max, ENOUGH_FILES);
    else
        checks_add(checks, FINDING_OK, "up to %" PRIu64 " open files", (uint64_t)files.rlim_max);
    if (processes.rlim_cur < ENOUGH_PROCESSES)
        checks_add(checks, FINDING_PROBLEM,
                   "at most %" PRIu64 " processes and threads can run; raise `ulimit -u` to %d",
                   (uint64_t)processes.rlim_cur, ENOUGH_PROCESSES);
    struct buffer *shared = buffer_new_shared(MIB, &error);
    if (shared == NULL)
        checks_add(checks, FINDING_PROBLEM, "%s", error.text);
    buffer_unref(shared);
}

static void check_gpus(struct checks *checks, const struct options *options)
{
    struct gpus wanted;
    struct error error;
    if (gpus_find(options, &wanted, &error) != 0) {
        checks_add(checks, FINDING_PROBLEM, "%s", error.text);
        return;
    }
    struct gpu_inventory inventory = gpus_count(0, true);
    if (inventory.count == 0) {
        checks_add(checks, wanted.items_count > 0 ? FINDING_PROBLEM : FINDING_NOTE,
                   "no GPU can be used: %s", inventory.error.text);
        return;
    }
    checks_add(checks, FINDING_OK, "%d GPU%s", inventory.count, plural((uint64_t)inventory.count));
    if (inventory.nccl > 0)
        checks_add(checks, FINDING_OK, "NCCL %d.%d.%d", inventory.nccl / 10000,
                   inventory.nccl / 100 % 100, inventory.nccl % 100);
    else
        checks_add(checks, FINDING_NOTE, "%s, unless your framework brings its own",
                   inventory.error.text);
}

static void check_disk(struct checks *checks, const char *dir)
{
    struct path path = path_absolute(dir);
    struct path above = path;
    struct statfs disk;
    const char *existing = above.text;
    while (statfs(existing, &disk) != 0) {
        if (errno != ENOENT || strcmp(existing, "/") == 0) {
            checks_add(checks, FINDING_PROBLEM, "cannot use %s: %s; choose another --dir",
                       path.text, strerror(errno));
            return;
        }
        existing = dirname(above.text);
    }
    double free_gib = (double)disk.f_bavail * (double)disk.f_bsize / GIB;
    if (access(existing, W_OK) != 0)
        checks_add(checks, FINDING_PROBLEM,
                   "cannot write to %s: %s; change its owner, or choose another --dir", existing,
                   strerror(errno));
    else if (free_gib < 1)
        checks_add(
            checks, FINDING_PROBLEM,
            "only %.0f MiB is free for %s; make room for checkpoints, or choose another --dir",
            free_gib * 1024, path.text);
    else
        checks_add(checks, FINDING_OK, "%.1f GiB free for %s", free_gib, path.text);
    if (disk.f_type == TMPFS_MAGIC || disk.f_type == OVERLAYFS_SUPER_MAGIC)
        checks_add(checks, FINDING_NOTE,
                   "%s goes with this %s; put --dir on a disk or a volume, or add --checkpoint-dir",
                   path.text, disk.f_type == TMPFS_MAGIC ? "machine's memory" : "container");
}

void checks_on_machine(struct checks *checks, const struct options *options)
{
    check_versions(checks);
    check_limits(checks);
    check_gpus(checks, options);
    if (!path_is_in_bucket(options->dir))
        check_disk(checks, options_dir(options));
}
