/* mirror.h: lets a program that computes on the processor keep arrays on its worker's GPU, on a
 * stream of its own, as a framework would. Without a GPU, each array is its own twin. */
#ifndef TEST_MIRROR_H
#define TEST_MIRROR_H

#include <paceline.h>

struct mirror {
    void *shown;  /* To the library. */
    void *pinned; /* NULL without a GPU. */
};

/* `gpu` may be -1. With the cue WRONG_GPU, the twins are on the next one. Returns the
 * stream, which it also gives to the job, if there is one. */
void *mirror_open(pace_job *job, int gpu);

/* It lasts as long as the process. */
struct mirror mirror_new(void *host, size_t size);

/* Returns the twin, before the bytes have reached it. */
void *mirror_put(struct mirror mirror, const void *host, size_t size);

void mirror_get(struct mirror mirror, void *host, size_t size);

#endif
