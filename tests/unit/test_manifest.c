#include <math.h>
#include <stdio.h>
#include <xxhash.h>

#include "checkpoint/format/format.h"
#include "common/util/xalloc.h"
#include "tests/support/memory_disk.h"
#include "tests/support/snapshot.h"
#include "tests/unit/suites.h"
#include "worker/state/fingerprint.h"

struct values {
    uint8_t bytes[13];
    double doubles[5];
    uint16_t halves[2][3];
    double real;
    int64_t integer;
    bool flag;
};

static struct error error;

static uint32_t add(struct state *state, struct entry entry, void *data)
{
    entry.indexed = entry.key == NULL;
    entry.key = entry.indexed ? "" : entry.key;
    entry.text = "";
    uint32_t id = state_add(state, &entry, data, &error);
    ck_assert_msg(id != 0, "%s", error.text);
    return id;
}

static void describe(struct state *state, struct values *values)
{
    add(state, (struct entry){ENTRY_TENSOR, .key = "a/b", .dtype = DTYPE_U8, (uint64_t[]){13}, 1},
        values->bytes);
    uint32_t dict = add(state, (struct entry){ENTRY_DICT, .key = "a"}, NULL);
    add(state,
        (struct entry){ENTRY_TENSOR, dict, .key = "0", .dtype = DTYPE_F64, (uint64_t[]){5}, 1},
        values->doubles);
    add(state, (struct entry){ENTRY_TENSOR, dict, .dtype = DTYPE_BF16, (uint64_t[]){2, 3}, 2},
        values->halves);
    add(state, (struct entry){ENTRY_TENSOR, dict, .key = "empty", .shape = (uint64_t[]){0, 3}, 2},
        NULL);
    add(state, (struct entry){ENTRY_FLOAT, dict, .index = -4}, &values->real);
    add(state, (struct entry){ENTRY_INT, .key = "integer"}, &values->integer);
    add(state, (struct entry){ENTRY_BOOL, .key = "flag"}, &values->flag);
}

static void save(struct disk *disk, struct state *state, uint32_t shares)
{
    struct share_file files[MAX_SHARES];
    struct manifest_info manifest_info = {.checkpoint = {{1, 2, {3, 2}}, files, shares}};
    struct arena *arena = or_abort(arena_new());
    struct pool pool = {0};
    struct snapshot snapshot = {0};
    ck_assert(disk->make_folder(disk, "save", &error));
    for (uint32_t i = 0; i < shares; i++) {
        struct span whole;
        ck_assert(state_snapshot(state, i, shares, &pool, &whole, &error));
        ck_assert(snapshot_open(whole, &snapshot, arena, &error));
        ck_assert(share_write(disk, "save",
                              (struct share_id){manifest_info.checkpoint.id, i, shares}, &snapshot,
                              &files[i], &error));
        span_drop(&whole);
    }
    ck_assert(
        manifest_write(disk, "save", &manifest_info, &snapshot.tree, snapshot.flat_size, &error));
    pool_clear(&pool);
    arena_free(arena);
}

static bool load(struct disk *disk, struct state *state)
{
    struct arena *arena = or_abort(arena_new());
    struct incoming incoming = {0};
    struct pool pool = {0};
    struct manifest manifest;
    bool ok = manifest_read(disk, "save", &manifest, arena, &error) == COPY_DURABLE;
    for (uint32_t i = 0; ok && i < manifest.shares_count; i++) {
        struct span whole = {0};
        ok = share_read(disk, "save",
                        &(struct stored_copy){{manifest.id, i, manifest.shares_count},
                                              manifest_file(&manifest.shares[i])},
                        (struct snapshot){manifest.state, .flat_size = manifest.flat_size}, &pool,
                        &whole, &error) == COPY_DURABLE &&
             incoming_add(&incoming, whole, i + 1 == manifest.shares_count, &error);
        span_drop(&whole);
    }
    ok = ok && state_load(state, &incoming, &error);
    incoming_clear(&incoming);
    pool_clear(&pool);
    arena_free(arena);
    return ok;
}

static struct memory_disk disk;
static struct values saved, loaded;
static struct state from, into;

static void set_up(void)
{
    struct chance chance = {5};
    for (size_t i = 0; i < offsetof(struct values, real); i++)
        ((uint8_t *)&saved)[i] = (uint8_t)chance_next(&chance);
    saved.integer = INT64_MIN;
    saved.flag = true;
    disk = memory_disk_new();
    describe(&from, &saved);
    describe(&into, &loaded);
}

static void tear_down(void)
{
    state_clear(&from);
    state_clear(&into);
    memory_disk_clear(&disk);
}

START_TEST(a_state_comes_back_from_any_number_of_shares)
{
    const double reals[] = {0.1, -0.0, INFINITY, -INFINITY, 5e-324, 1e300};
    saved.real = reals[(size_t)_i % COUNT_OF(reals)];
    save(&disk.disk, &from, (uint32_t)_i);
    ck_assert_msg(load(&disk.disk, &into), "%s", error.text);
    ck_assert_mem_eq(loaded.bytes, saved.bytes, sizeof saved.bytes);
    ck_assert_mem_eq(loaded.doubles, saved.doubles, sizeof saved.doubles);
    ck_assert_mem_eq(loaded.halves, saved.halves, sizeof saved.halves);
    ck_assert_mem_eq(&loaded.real, &saved.real, sizeof saved.real);
    ck_assert(loaded.integer == INT64_MIN && loaded.flag);
}
END_TEST

START_TEST(any_flipped_or_missing_byte_is_found_and_its_file_named)
{
    save(&disk.disk, &from, 2);
    EACH (file, &disk, files) {
        for (size_t i = 0; i < file->contents.size; i++) {
            file->contents.data[i] ^= 1;
            if (load(&disk.disk, &into) || strstr(error.text, file->path) == NULL)
                ck_abort_msg("byte %zu of %s: %s", i, file->path, error.text);
            file->contents.data[i] ^= 1;
        }
        if (file->contents.size > 0) {
            file->contents.size--;
            ck_assert(!load(&disk.disk, &into));
            file->contents.size++;
        }
    }
    ck_assert(load(&disk.disk, &into));
}
END_TEST

START_TEST(a_check_in_parts_reads_little_and_finds_any_flipped_byte)
{
    enum { PART = 50 };
    struct arena *arena = or_abort(arena_new());
    struct manifest manifest;
    struct share_checker checker = {0};
    save(&disk.disk, &from, 1);
    ck_assert(manifest_read(&disk.disk, "save", &manifest, arena, &error) == COPY_DURABLE);
    struct stored_copy copy = {{manifest.id, 0, 1}, manifest_file(&manifest.shares[0])};
    uint8_t *bytes = NULL;
    EACH (file, &disk, files)
        if (strstr(file->path, "share-") != NULL)
            bytes = file->contents.data;
    bytes = or_abort(bytes);
    for (uint64_t i = 0; i < 2 * copy.file.size; i++) {
        uint8_t flip = i % 2;
        bytes[i / 2] ^= flip;
        for (uint64_t at = PART; at < copy.file.size + PART; at += PART)
            ck_assert(share_check_part(&disk.disk, "save", &copy, &checker, PART, &error) ==
                      (flip != 0 && at >= copy.file.size ? COPY_DAMAGED : COPY_DURABLE));
        bytes[i / 2] ^= flip;
    }
    arena_free(arena);
}
END_TEST

/* With a checksum that holds, as one who meant harm would write it. */
static void edit_manifest(const char *old, const char *new)
{
    struct bytes *contents = NULL;
    EACH (file, &disk, files)
        if (strstr(file->path, MANIFEST_FILE) != NULL)
            contents = &file->contents;
    char *text =
        xformat("%.*s", (int)((struct bytes *)or_abort(contents))->size - 20, contents->data);
    char *at = or_abort(strstr(text, old));
    xreplace(&text, "%.*s%s%s", (int)(at - text), text, new, at + strlen(old));
    xreplace(&text, "%s%016" PRIx64 "\"\n}\n", text, XXH3_64bits(text, strlen(text)));
    free(contents->data);
    *contents = (struct bytes){(uint8_t *)text, strlen(text), strlen(text)};
}

static const char *const hostile_edits[][3] = {
    {"\"share-00000", "\"../share-00000", "a file name that is not Paceline's"},
    {"\"share-00000-of-00001.safetensors", "\"/dev/zero", "a file name that is not Paceline's"},
    {"\"size\": ", "\"size\": 99999999999", "size that does not fit"},
    {"\"size\": ", "\"size\": -", "a value that it cannot have"},
    {"\"size\": ", "\"size\": 1", "bytes, not"},
    {"\"end\": ", "\"end\": 99999999999", "range or size that does not fit"},
    {"     13\n", "     9223372036854775807\n", "too large"},
    {"\"version\": 1", "\"version\": 3", "from a newer Paceline"},
};

START_TEST(a_hostile_manifest_is_refused_before_any_share_is_read)
{
    save(&disk.disk, &from, 1);
    edit_manifest(hostile_edits[_i][0], hostile_edits[_i][1]);
    disk.operations = 0;
    ck_assert(!load(&disk.disk, &into));
    ck_assert_msg(strstr(error.text, hostile_edits[_i][2]) != NULL, "%s", error.text);
    ck_assert_uint_le(disk.operations, 3);
}
END_TEST

START_TEST(a_different_tree_is_named_and_left_alone)
{
    save(&disk.disk, &from, 1);
    into.tree.entries[4].shape[1] = 2;
    ck_assert(!load(&disk.disk, &into));
    ck_assert_str_eq(error.text,
                     "a/0 has the shape BF16[2, 2] here, but BF16[2, 3] in the job's state");
    into.tree.entries[4].shape[1] = 3;
    add(&into, (struct entry){ENTRY_NONE, .key = "extra"}, NULL);
    ck_assert(!load(&disk.disk, &into));
    ck_assert_str_eq(error.text, "extra is in this worker's state, but not in the job's");
    ck_assert_int_eq(loaded.integer, 0);
}
END_TEST

/* Copies are made from snapshots, so a later version must still write these very bytes. The
 * fixtures hold only small shares, which are padded differently. */
START_TEST(a_large_share_has_the_bytes_of_the_first_format)
{
    struct entry entries[] = {{ENTRY_DICT},
                              {ENTRY_TENSOR, .key = "w", .dtype = DTYPE_U8, (uint64_t[]){MIB}, 1}};
    struct span zeros = {or_abort(buffer_new_shared(MIB, &error)), 0, MIB};
    char *expected = xcalloc(4 * KIB + MIB, 1);
    memcpy(expected, &(uint64_t){4 * KIB - 8}, 8);
    snprintf(expected + 8, 4 * KIB, "%-4088s",
             "{\"__metadata__\":{\"format\":\"pt\"},\"w\":{\"dtype\":\"U8\",\"shape\":[1048576],"
             "\"data_offsets\":[0,1048576]}}");
    ck_assert(
        files_equal(share_measure(&(struct snapshot){{entries, 2}, 0, MIB, MIB, zeros}),
                    (struct share_file){4 * KIB + MIB, XXH3_64bits(expected, 4 * KIB + MIB)}));
    free(expected);
    span_drop(&zeros);
}
END_TEST

static uint64_t digest_at(uint64_t turn)
{
    struct check check = {
        .fingerprint.order = {{turn * CHECK_EVERY}, turn == NEVER ? CHECK_WHOLE : CHECK_SAMPLE}};
    ck_assert(check_state(&from, &(struct spec){0}, NULL, &check, &error));
    arena_free(check.arena);
    return check.fingerprint.digest;
}

START_TEST(sampled_digests_come_to_every_byte_in_turn)
{
    enum { TURNS = 3 };
    size_t size = 16 * MIB * TURNS - MIB - 1;
    uint8_t *bytes = xcalloc(size, 1);
    add(&from,
        (struct entry){ENTRY_TENSOR, .key = "large", .dtype = DTYPE_U8, &(uint64_t){size}, 1},
        bytes);
    const uint64_t turns[] = {0, 1, 2, NEVER};
    uint64_t before[COUNT_OF(turns)];
    for (size_t i = 0; i < COUNT_OF(turns); i++)
        before[i] = digest_at(turns[i]);
    bytes[_i == 0 ? size - 1 : (size_t)_i * 70000]++;
    unsigned noticed = 0;
    for (size_t i = 0; i < COUNT_OF(turns); i++)
        noticed += digest_at(turns[i]) != before[i];
    ck_assert_uint_eq(noticed, 2);
    free(bytes);
}
END_TEST

START_TEST(no_two_entries_share_a_path)
{
    static const char *const expected[] = {"a%2Fb", "a", "a/%30", "a/0", "a/empty", "a/-4"};
    for (uint32_t i = 0; i < COUNT_OF(expected); i++) {
        char *path = tree_path(&from.tree, i + 1);
        ck_assert_str_eq(path, expected[i]);
        free(path);
    }
}
END_TEST

void add_manifest_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, a_state_comes_back_from_any_number_of_shares, 1, 13);
    tcase_add_test(tests, any_flipped_or_missing_byte_is_found_and_its_file_named);
    tcase_add_test(tests, a_check_in_parts_reads_little_and_finds_any_flipped_byte);
    tcase_add_loop_test(tests, a_hostile_manifest_is_refused_before_any_share_is_read, 0,
                        COUNT_OF(hostile_edits));
    tcase_add_test(tests, a_different_tree_is_named_and_left_alone);
    tcase_add_test(tests, a_large_share_has_the_bytes_of_the_first_format);
    tcase_add_loop_test(tests, sampled_digests_come_to_every_byte_in_turn, 0, 3);
    tcase_add_test(tests, no_two_entries_share_a_path);
}
