#include <unistd.h>
#include <utlist.h>

#include "common/mem/pool.h"
#include "common/os/channel.h"
#include "common/util/xalloc.h"
#include "tests/unit/suites.h"

static struct channel *lender, *borrower;
static struct pool pool;
static struct message *inbox;
static struct error error;

static void connect_pair(void)
{
    int ends[2];
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    lender = channel_new(ends[0]);
    borrower = channel_new(ends[1]);
    pool.shared = true;
}

static void close_pair(void)
{
    messages_clear(&inbox);
    channel_free(lender);
    channel_free(borrower);
    pool_clear(&pool);
}

/* Lends a buffer whose first byte is `mark`. Only the pool and the channel then hold it. */
static struct buffer *lend(uint8_t mark, const char *text)
{
    struct message message = {MSG_DONE, .done = {mark, text}};
    struct outbox outbox = {0};
    ck_assert(pool_take(&pool, 5000, &message.data, &error));
    struct buffer *buffer = message.data.buffer;
    buffer->bytes[0] = mark;
    outbox_send(&outbox, TO_WORKER, 0, &message);
    ck_assert(channel_send(lender, outbox.actions, &error));
    outbox_clear(&outbox);
    span_drop(&message.data);
    return buffer;
}

static void pass(struct channel *from, struct channel *to)
{
    ck_assert(channel_flush(from, true, &error));
    ck_assert_int_eq(channel_receive(to, &inbox, &error), CHANNEL_OPEN);
}

START_TEST(a_buffer_is_not_used_again_until_it_is_returned)
{
    struct buffer *first = lend(1, "");
    pass(lender, borrower);
    pass(borrower, lender);
    ck_assert_ptr_ne(lend(2, ""), first);
    ck_assert_uint_eq(span_bytes(inbox->data)[0], 1);
    const uint8_t *mapping = span_bytes(inbox->data);
    messages_clear(&inbox);
    pass(borrower, lender);
    ck_assert_ptr_eq(lend(3, ""), first);
    pass(lender, borrower);
    ck_assert_ptr_eq(span_bytes(inbox->next->data), mapping);
    ck_assert_uint_eq(mapping[0], 3);
}
END_TEST

START_TEST(a_borrowed_buffer_outlives_its_lender)
{
    lend(9, "");
    pass(lender, borrower);
    channel_free(lender);
    lender = NULL;
    pool_clear(&pool);
    ck_assert_int_eq(channel_receive(borrower, &inbox, &error), CHANNEL_CLOSED);
    ck_assert_uint_eq(span_bytes(inbox->data)[0], 9);
}
END_TEST

START_TEST(a_buffer_that_the_pool_gives_up_is_unmapped_on_both_sides)
{
    int own_fd = lend(1, "")->fd;
    pass(lender, borrower);
    int borrowed_fd = inbox->data.buffer->fd;
    messages_clear(&inbox);
    pass(borrower, lender);
    pool_trim(&pool);
    pool_trim(&pool);
    pass(lender, borrower);
    ck_assert_int_eq(close(own_fd), -1);
    ck_assert_int_eq(close(borrowed_fd), -1);
}
END_TEST

START_TEST(more_than_the_socket_holds_arrives_whole_and_in_order)
{
    enum { COUNT = 200, LENGTH = 20000 };
    char *text = memset(xcalloc(LENGTH + 1, 1), 'x', LENGTH);
    const struct message *message;
    int count = 0;
    for (int i = 0; i < COUNT; i++)
        lend((uint8_t)i, text);
    for (int turn = 0; turn < 1000; turn++)
        pass(lender, borrower);
    DL_FOREACH (inbox, message) {
        ck_assert_uint_eq(span_bytes(message->data)[0], count++);
        ck_assert(strcmp(message->done.error, text) == 0);
    }
    ck_assert_int_eq(count, COUNT);
    free(text);
}
END_TEST

START_TEST(noise_breaks_the_channel_and_nothing_else)
{
    struct chance chance = {(uint64_t)_i};
    uint64_t noise[32];
    for (size_t i = 0; i < COUNT_OF(noise); i++)
        noise[i] = chance_next(&chance);
    noise[0] = (uint64_t)_i | (uint64_t)16 << 32;
    ck_assert_int_eq(write(channel_fd(lender), noise, sizeof noise), sizeof noise);
    ck_assert_int_eq(channel_receive(borrower, &inbox, &error), CHANNEL_BROKEN);
    ck_assert_ptr_null(inbox);
}
END_TEST

void add_channel_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, connect_pair, close_pair);
    tcase_add_test(tests, a_buffer_is_not_used_again_until_it_is_returned);
    tcase_add_test(tests, a_borrowed_buffer_outlives_its_lender);
    tcase_add_test(tests, a_buffer_that_the_pool_gives_up_is_unmapped_on_both_sides);
    tcase_add_test(tests, more_than_the_socket_holds_arrives_whole_and_in_order);
    tcase_add_loop_test(tests, noise_breaks_the_channel_and_nothing_else, 0, 6);
}
