#include "tests/gpu_double/bench.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

struct path {
    char text[PATH_MAX];
};

static struct path path_of(const char *name)
{
    const char *folder = getenv("TEST_DIR");
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder == NULL ? "." : folder, name);
    return path;
}

int bench_open(const char *name, int flags)
{
    return open(path_of(name).text, flags | O_CLOEXEC, 0666);
}

void bench_remove(const char *name)
{
    unlink(path_of(name).text);
}

void *bench_map(int fd, size_t size)
{
    void *bytes = fd < 0 || ftruncate(fd, (off_t)size) != 0
                      ? MAP_FAILED
                      : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        violation("cannot map a file of TEST_DIR: %s", strerror(errno));
    /* Reading ahead would fill the holes of a sparse file. */
    madvise(bytes, size, MADV_RANDOM);
    close(fd);
    return bytes;
}

void *bench_allocate(size_t size)
{
    void *bytes = calloc(1, size == 0 ? 1 : size);
    if (bytes == NULL)
        violation("the host has no %zu bytes left", size);
    return bytes;
}

void violation(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(bench_open("gpu-violations", O_WRONLY | O_CREAT | O_APPEND), "gpu double: %s\n", text);
    dprintf(STDERR_FILENO, "gpu double: %s\n", text);
    abort();
}

bool fires(const char *name, uint64_t number)
{
    char file[64];
    snprintf(file, sizeof file, "fired-%s", name);
    return cue(name, number) && first_time(file);
}

static _Atomic uint64_t *counters;

static void map_counters(void)
{
    const char *worker = getenv("PACELINE_WORKER");
    char name[NAME_MAX];
    snprintf(name, sizeof name, "gpu-counters-%s", worker == NULL ? "solo" : worker);
    counters = bench_map(bench_open(name, O_RDWR | O_CREAT), COUNTER_COUNT * sizeof *counters);
}

static _Atomic uint64_t *word_of(enum counter counter)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, map_counters);
    return &counters[counter];
}

void counter_add(enum counter counter, uint64_t amount)
{
    atomic_fetch_add(word_of(counter), amount);
}

void counter_set(enum counter counter, uint64_t value)
{
    atomic_store(word_of(counter), value);
}

uint32_t random_below(uint32_t limit)
{
    static _Thread_local uint64_t state;
    if (state == 0 && getrandom(&state, sizeof state, 0) != sizeof state)
        state = (uint64_t)getpid();
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32) % limit;
}

void fill_with_garbage(void *bytes, size_t size)
{
    memset(bytes, 0x41 + (int)random_below(15), size);
}
