/* hugepages.h: huge pages for shared memory.
 *
 * Taking, mapping and freeing small pages costs several times as much as filling them. Linux gives
 * shared memory no huge pages by default, but from 6.1 on it makes them on request. */
#ifndef PACE_COMMON_MEM_HUGEPAGES_H
#define PACE_COMMON_MEM_HUGEPAGES_H

#include "common/util/util.h"

#define HUGE_PAGE (2 * MIB)

/* A shared mmap() of the file's start, at an address that suits huge pages. */
void *pages_map(int fd, size_t size, int protection);

/* Asks for the huge pages that lie wholly in this writable range, best before it is written. Its
 * contents stay as they are. False if the kernel has none to give: stop asking, as each refusal
 * costs time. */
bool pages_enlarge(void *bytes, size_t size);

#endif
