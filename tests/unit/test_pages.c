#include <sys/mman.h>
#include <unistd.h>

#include "checkpoint/format/disk.h"
#include "checkpoint/io/real_disk.h"
#include "common/mem/buffer.h"
#include "common/mem/hugepages.h"
#include "common/mem/pool.h"
#include "common/util/xalloc.h"
#include "tests/unit/suites.h"

static const size_t sizes[] = {HUGE_PAGE, HUGE_PAGE + 1, 3 * HUGE_PAGE - 1, 5 * HUGE_PAGE + 4099};
static const size_t skews[] = {0, 4 * KIB, HUGE_PAGE, 2 * HUGE_PAGE - 4 * KIB, 8};
static struct error error;

static struct buffer *patterned(size_t size)
{
    struct buffer *buffer = or_abort(buffer_new_private(size));
    for (size_t i = 0; i < size; i++)
        buffer->bytes[i] = (uint8_t)(1 + i % 251);
    return buffer;
}

START_TEST(a_large_buffer_is_aligned_whole_and_shared)
{
    struct buffer *pattern = patterned(sizes[_i]);
    struct buffer *own = or_abort(pool_new_buffer(&(struct pool){0}, sizes[_i], true, &error));
    struct buffer *lent = or_abort(buffer_map(dup(own->fd), &error));
    ck_assert_uint_eq(((uintptr_t)own->bytes | (uintptr_t)lent->bytes) % HUGE_PAGE, 0);
    ck_assert_uint_eq(lent->size, sizes[_i]);
    memcpy(own->bytes, pattern->bytes, own->size);
    ck_assert_int_eq(memcmp(lent->bytes, pattern->bytes, lent->size), 0);
    buffer_unref(lent);
    buffer_unref(own);
    buffer_unref(pattern);
}
END_TEST

START_TEST(a_buffer_that_is_freed_in_the_background_is_unmapped_and_closed)
{
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    buffers_free_in_background();
    struct buffer *buffer = or_abort(buffer_new_lazy(256 * MIB, &error));
    uint8_t *last_page = buffer->bytes + buffer->size - 4 * KIB;
    /* The pipe ends when the buffer's descriptor is closed. */
    ck_assert_int_ge(dup2(ends[1], buffer->fd), 0);
    close(ends[1]);
    buffer_unref(buffer);
    ck_assert_int_eq(read(ends[0], &(char){0}, 1), 0);
    ck_assert_int_eq(msync(last_page, 4 * KIB, MS_ASYNC), -1);
    close(ends[0]);
}
END_TEST

/* Another process takes memory from the moment that we have looked. */
static uint64_t memory_left;

static uint64_t dwindling_memory(void)
{
    uint64_t left = memory_left;
    memory_left -= min_u64(left, 2 * POOL_LOOK_BYTES);
    return left;
}

START_TEST(a_buffer_is_given_up_when_another_process_takes_the_memory)
{
    struct pool pool = {.shared = true, .available = dwindling_memory};
    struct span span = {0};
    memory_left = 80 * MIB;
    ck_assert(!pool_take(&pool, 32 * MIB, &span, &error));
    ck_assert_ptr_nonnull(strstr(error.text, "64 MiB are needed"));

    pool.lazy = true;
    memory_left = 64 * MIB;
    ck_assert(pool_take(&pool, 32 * MIB, &span, &error));
    ck_assert(!pool_may_fill(&pool, span.buffer, &error));
    memset(span_bytes(span), 1, span.size);
    ck_assert(pool_may_fill(&pool, span.buffer, &error));
    span_drop(&span);
    pool_clear(&pool);
}
END_TEST

START_TEST(enlarging_pages_keeps_what_they_hold)
{
    struct buffer *pattern = patterned(sizes[_i]);
    struct buffer *buffer = or_abort(buffer_new_lazy(sizes[_i], &error));
    size_t half = buffer->size / 2;
    memcpy(buffer->bytes, pattern->bytes, half);
    memset(pattern->bytes + half, 0, buffer->size - half);
    pages_enlarge(buffer->bytes, buffer->size);
    ck_assert_int_eq(memcmp(buffer->bytes, pattern->bytes, buffer->size), 0);
    buffer_unref(buffer);
    buffer_unref(pattern);
}
END_TEST

START_TEST(a_large_file_is_read_to_any_address_and_no_further)
{
    char path[] = "/tmp/paceline-pages-XXXXXX";
    size_t size = sizes[COUNT_OF(sizes) - 1];
    struct disk disk = disk_real();
    struct buffer *pattern = patterned(size);
    struct buffer *buffer = or_abort(buffer_new_lazy(size + 3 * HUGE_PAGE, &error));
    uint8_t *place = buffer->bytes + skews[_i];
    close(mkstemp(path));
    bool ok = disk.write(&disk, path, &(struct iovec){pattern->bytes, size}, 1, &error) &&
              disk.read(&disk, path, 4 * KIB, place, size - 8 * KIB, &error);
    unlink(path);
    ck_assert_msg(ok, "%s", error.text);
    ck_assert_int_eq(memcmp(place, pattern->bytes + 4 * KIB, size - 8 * KIB), 0);
    size_t written = 0;
    for (size_t i = 0; i < buffer->size; i++)
        written += buffer->bytes[i] != 0;
    ck_assert_uint_eq(written, size - 8 * KIB);
    buffer_unref(buffer);
    buffer_unref(pattern);
}
END_TEST

void add_pages_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_large_buffer_is_aligned_whole_and_shared, 0, COUNT_OF(sizes));
    tcase_add_test(tests, a_buffer_that_is_freed_in_the_background_is_unmapped_and_closed);
    tcase_add_test(tests, a_buffer_is_given_up_when_another_process_takes_the_memory);
    tcase_add_loop_test(tests, enlarging_pages_keeps_what_they_hold, 0, COUNT_OF(sizes));
    tcase_add_loop_test(tests, a_large_file_is_read_to_any_address_and_no_further, 0,
                        COUNT_OF(skews));
}
