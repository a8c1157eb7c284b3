#include "common/mem/hugepages.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

static size_t gap_to_huge_page(const void *bytes)
{
    return round_up((uintptr_t)bytes, HUGE_PAGE) - (uintptr_t)bytes;
}

void *pages_map(int fd, size_t size, int protection)
{
    if (size < HUGE_PAGE)
        return mmap(NULL, size, protection, MAP_SHARED, fd, 0);
    size = round_up(size, (size_t)sysconf(_SC_PAGESIZE));
    uint8_t *room = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return MAP_FAILED;
    size_t gap = gap_to_huge_page(room);
    if (mmap(room + gap, size, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
        int cause = errno;
        munmap(room, size + HUGE_PAGE);
        errno = cause;
        return MAP_FAILED;
    }
    if (gap > 0)
        munmap(room, gap);
    munmap(room + gap + size, HUGE_PAGE - gap);
    return room + gap;
}

bool pages_enlarge(void *bytes, size_t size)
{
    size_t gap = gap_to_huge_page(bytes);
    if (size < gap + HUGE_PAGE)
        return true;
    uint8_t *first = (uint8_t *)bytes + gap;
    size = (size - gap) / HUGE_PAGE * HUGE_PAGE;
    /* The kernel only collapses a range that has a page already. */
    for (size_t at = 0; at < size; at += HUGE_PAGE)
        if (madvise(first + at, 1, MADV_POPULATE_WRITE) != 0)
            return false;
    return madvise(first, size, MADV_COLLAPSE) == 0 || errno == EAGAIN;
}
