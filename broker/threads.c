#include "broker/threads.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/must.h"

/* Threads take slices as they get to them, so one that wakes late delays nobody. */
#define SLICE (256 * KIB)

/* Below this, waking a thread takes longer than its share of the sum. */
#define PARALLEL_FROM (2 * MIB)

/* Memory bandwidth is used up well before this. */
enum { MAX_THREADS = 16 };

struct threads {
    struct summer summer;
    pthread_t helpers[MAX_THREADS];
    unsigned helpers_count;
    pthread_mutex_t lock;
    pthread_cond_t work, idle;
    const struct fold *fold; /* NULL once every slice has been taken. */
    atomic_size_t next;
    unsigned busy;
    bool closing;
};

static void take_slices(struct threads *threads, const struct fold *fold)
{
    for (size_t at; (at = atomic_fetch_add(&threads->next, SLICE)) < fold->out.size;)
        fold_range(fold, at, min_u64(at + SLICE, fold->out.size));
}

static void *help(void *argument)
{
    struct threads *threads = argument;
    pthread_mutex_lock(&threads->lock);
    while (!threads->closing) {
        const struct fold *fold = threads->fold;
        if (fold == NULL) {
            pthread_cond_wait(&threads->work, &threads->lock);
            continue;
        }
        threads->busy++;
        pthread_mutex_unlock(&threads->lock);
        take_slices(threads, fold);
        pthread_mutex_lock(&threads->lock);
        threads->fold = NULL;
        if (--threads->busy == 0)
            pthread_cond_signal(&threads->idle);
    }
    pthread_mutex_unlock(&threads->lock);
    return NULL;
}

static void share_out(struct threads *threads, const struct fold *fold)
{
    if (fold->out.size < PARALLEL_FROM || threads->helpers_count == 0) {
        fold_range(fold, 0, fold->out.size);
        return;
    }
    pthread_mutex_lock(&threads->lock);
    threads->fold = fold;
    atomic_store(&threads->next, 0);
    pthread_mutex_unlock(&threads->lock);
    pthread_cond_broadcast(&threads->work);
    take_slices(threads, fold);
    pthread_mutex_lock(&threads->lock);
    threads->fold = NULL;
    while (threads->busy > 0)
        pthread_cond_wait(&threads->idle, &threads->lock);
    pthread_mutex_unlock(&threads->lock);
}

static void run(struct summer *summer, const struct fold *fold)
{
    uint64_t began_us = clock_now_us();
    share_out((struct threads *)summer, fold);
    summer->busy_us += clock_now_us() - began_us;
}

struct summer *threads_new(unsigned threads)
{
    struct threads *made = must_alloc(1, sizeof *made);
    made->summer.run = run;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->work, NULL);
    pthread_cond_init(&made->idle, NULL);
    while (made->helpers_count + 1 < min_u64(threads, MAX_THREADS) &&
           pthread_create(&made->helpers[made->helpers_count], NULL, help, made) == 0)
        made->helpers_count++;
    return &made->summer;
}

void threads_free(struct summer *summer)
{
    struct threads *threads = (struct threads *)summer;
    pthread_mutex_lock(&threads->lock);
    threads->closing = true;
    pthread_cond_broadcast(&threads->work);
    pthread_mutex_unlock(&threads->lock);
    for (unsigned i = 0; i < threads->helpers_count; i++)
        pthread_join(threads->helpers[i], NULL);
    free(threads);
}
