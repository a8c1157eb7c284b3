#include <math.h>

#include "common/proto/message.h"
#include "common/util/json.h"
#include "common/util/text.h"
#include "tests/unit/suites.h"

static struct bytes sample(void)
{
    struct worker_heartbeat workers[] = {
        {.start = 3, .state = WORKER_FOLLOWING, .holds = {1ULL << 40, 7}},
        {.error = "caf\xc3\xa9", .gone = true}};
    struct message message = {
        MSG_HEARTBEAT,
        .heartbeat = {.name = "n0", .progress.loss = -0.25, .workers = workers, .workers_count = 2},
        .envelope.job_id = UINT64_MAX};
    struct bytes bytes = {0};
    ck_assert(message_encode(&message, &bytes));
    return bytes;
}

START_TEST(a_message_survives_the_wire)
{
    struct error error;
    struct bytes bytes = sample();
    struct message *message = message_decode(bytes.data, bytes.size, &error);
    free(bytes.data);
    ck_assert_ptr_nonnull(message);
    const struct heartbeat *heartbeat = &message->heartbeat;
    ck_assert_uint_eq(message->envelope.job_id, UINT64_MAX);
    ck_assert_str_eq(heartbeat->name, "n0");
    ck_assert_str_eq(heartbeat->address, "");
    ck_assert_double_eq(heartbeat->progress.loss, -0.25);
    ck_assert_uint_eq(heartbeat->workers_count, 2);
    ck_assert_int_eq(heartbeat->workers[0].state, WORKER_FOLLOWING);
    ck_assert(versions_equal(heartbeat->workers[0].holds, (struct state_version){1ULL << 40, 7}));
    ck_assert_str_eq(heartbeat->workers[1].error, "caf\xc3\xa9");
    message_unref(message);
}
END_TEST

START_TEST(a_message_that_is_cut_or_extended_is_refused)
{
    struct error error;
    struct bytes bytes = sample();
    size_t size = bytes.size;
    ck_assert(bytes_append(&bytes, "", 1));
    for (size_t length = 0; length <= bytes.size; length++)
        if (length != size)
            ck_assert_ptr_null(message_decode(bytes.data, length, &error));
    free(bytes.data);
}
END_TEST

/* Whatever is accepted must be a message that we could have sent ourselves. */
START_TEST(mangled_messages_are_refused_or_valid)
{
    struct chance chance = {1};
    struct error error;
    unsigned accepted = 0;
    for (int round = 0; round < 20000; round++) {
        struct bytes bytes = sample();
        for (uint32_t flips = chance_in(&chance, 1, 3); flips > 0; flips--)
            bytes.data[chance_next(&chance) % bytes.size] = (uint8_t)chance_next(&chance);
        struct message *message = message_decode(bytes.data, bytes.size, &error);
        bytes.size = 0;
        if (message != NULL && message_encode(message, &bytes)) {
            struct message *again = message_decode(bytes.data, bytes.size, &error);
            ck_assert_ptr_nonnull(again);
            message_unref(again);
            accepted++;
        }
        message_unref(message);
        free(bytes.data);
    }
    ck_assert(accepted > 0 && accepted < 10000);
}
END_TEST

START_TEST(a_huge_stated_length_is_refused_before_it_is_allocated)
{
    struct error error;
    ck_assert_ptr_null(message_decode((uint8_t[]){0xdd, 0x05, 0, 0, 0, 1}, 6, &error));
    assert_contains(error.text, "cut short");
}
END_TEST

START_TEST(another_version_is_named)
{
    struct error error;
    struct bytes bytes = sample();
    ck_assert(!message_has_other_version(bytes.data, bytes.size));
    bytes.data[1] = WIRE_VERSION + 1;
    ck_assert(message_has_other_version(bytes.data, bytes.size));
    ck_assert_ptr_null(message_decode(bytes.data, bytes.size, &error));
    assert_contains(error.text, "speaks protocol version");
    free(bytes.data);
}
END_TEST

START_TEST(json_takes_any_text_and_any_measure)
{
    struct status status = {.reason = "a\xff\xc3\"\n\xed\xa0\x80z\xe2\x82\xac", .loss = INFINITY};
    json_t *json = json_from_struct(&status_schema, &status, JSON_ALL_FIELDS);
    ck_assert_str_eq(json_string_value(json_object_get(json, "reason")), "a??\"\n???z\xe2\x82\xac");
    ck_assert(json_is_null(json_object_get(json, "loss")));
    ck_assert(!text_is_utf8("\xc0\xaf") && !text_is_utf8("\xf4\x90\x80\x80") &&
              text_is_utf8("\xf0\x9f\x98\x80"));
    json_decref(json);
}
END_TEST

void add_codec_tests(TCase *tests)
{
    tcase_add_test(tests, a_message_survives_the_wire);
    tcase_add_test(tests, a_message_that_is_cut_or_extended_is_refused);
    tcase_add_test(tests, mangled_messages_are_refused_or_valid);
    tcase_add_test(tests, a_huge_stated_length_is_refused_before_it_is_allocated);
    tcase_add_test(tests, another_version_is_named);
    tcase_add_test(tests, json_takes_any_text_and_any_measure);
}
