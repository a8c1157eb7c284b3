#include "broker/io/reduce_pool.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/os/clock.h"
#include "common/util/xalloc.h"

/* Threads take slices as they get to them, so one that wakes late delays nobody. */
#define SLICE (256 * KIB)

/* Below this, waking a thread takes longer than its share of the sum. */
#define PARALLEL_FROM (2 * MIB)

/* Memory bandwidth is used up well before this many threads. */
enum { MAX_THREADS = 16 };

struct threads {
    struct reducer reducer;
    pthread_t helpers[MAX_THREADS];
    unsigned helpers_count;
    pthread_mutex_t lock;
    pthread_cond_t work, idle;
    const struct reduce_task *reduce_task; /* NULL once every slice has been taken. */
    atomic_size_t next;
    unsigned busy;
    bool closing;
};

static void take_slices(struct threads *threads, const struct reduce_task *reduce_task)
{
    for (size_t at; (at = atomic_fetch_add(&threads->next, SLICE)) < reduce_task->out.size;)
        reduce_bytes(reduce_task, at, min_u64(at + SLICE, reduce_task->out.size));
}

static void *run_helper(void *argument)
{
    struct threads *threads = argument;
    pthread_mutex_lock(&threads->lock);
    while (!threads->closing) {
        const struct reduce_task *reduce_task = threads->reduce_task;
        if (reduce_task == NULL) {
            pthread_cond_wait(&threads->work, &threads->lock);
            continue;
        }
        threads->busy++;
        pthread_mutex_unlock(&threads->lock);
        take_slices(threads, reduce_task);
        pthread_mutex_lock(&threads->lock);
        threads->reduce_task = NULL;
        if (--threads->busy == 0)
            pthread_cond_signal(&threads->idle);
    }
    pthread_mutex_unlock(&threads->lock);
    return NULL;
}

static void reduce_in_parallel(struct threads *threads, const struct reduce_task *reduce_task)
{
    if (reduce_task->out.size < PARALLEL_FROM || threads->helpers_count == 0) {
        reduce_bytes(reduce_task, 0, reduce_task->out.size);
        return;
    }
    pthread_mutex_lock(&threads->lock);
    threads->reduce_task = reduce_task;
    atomic_store(&threads->next, 0);
    pthread_mutex_unlock(&threads->lock);
    pthread_cond_broadcast(&threads->work);
    take_slices(threads, reduce_task);
    pthread_mutex_lock(&threads->lock);
    threads->reduce_task = NULL;
    while (threads->busy > 0)
        pthread_cond_wait(&threads->idle, &threads->lock);
    pthread_mutex_unlock(&threads->lock);
}

static void run(struct reducer *reducer, const struct reduce_task *reduce_task)
{
    uint64_t began_us = clock_now_us();
    reduce_in_parallel((struct threads *)reducer, reduce_task);
    reducer->busy_us += clock_now_us() - began_us;
}

struct reducer *reduce_pool_new(unsigned threads)
{
    struct threads *made = xcalloc(1, sizeof *made);
    made->reducer.run = run;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->work, NULL);
    pthread_cond_init(&made->idle, NULL);
    while (made->helpers_count + 1 < min_u64(threads, MAX_THREADS) &&
           pthread_create(&made->helpers[made->helpers_count], NULL, run_helper, made) == 0)
        made->helpers_count++;
    return &made->reducer;
}

void reduce_pool_free(struct reducer *reducer)
{
    struct threads *threads = (struct threads *)reducer;
    pthread_mutex_lock(&threads->lock);
    threads->closing = true;
    pthread_cond_broadcast(&threads->work);
    pthread_mutex_unlock(&threads->lock);
    for (unsigned i = 0; i < threads->helpers_count; i++)
        pthread_join(threads->helpers[i], NULL);
    free(threads);
}
