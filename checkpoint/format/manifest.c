#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "checkpoint/format/format.h"
#include "common/util/json.h"
#include "common/util/path.h"
#include "common/util/xalloc.h"

#define FORMAT_NAME "paceline-checkpoint"
#define MAX_MANIFEST (64 * MIB)

/* A later format gets the next number, and these stay readable. Version 2 has frozen tensors apart,
 * and is written only for a state with those. */
enum { FIRST_VERSION = 1, FROZEN_VERSION = 2, FORMAT_VERSION = FROZEN_VERSION };

/* The file ends with a hash of everything before the hash's own digits. */
#define HASH_KEY ",\n \"checksum\": \""
#define HASH_TAIL "%016" PRIx64 "\"\n}\n"
enum { HASH_TAIL_SIZE = 20 };

#define SELF struct manifest_share
SCHEMA(manifest_share, PLAIN(file, "file"), PLAIN(size, "size"), HEX(hash, "hash"),
       PLAIN(begin, "begin"), PLAIN(end, "end"), HEX(frozen, "frozen"));
#undef SELF
#define SELF struct manifest
SCHEMA(manifest, PLAIN(format, "format"), PLAIN(version, "version"), STRUCT(id, save_id, "id"),
       STRUCT(job, spec, "job"), PLAIN(threads, "threads"), LIST(shares, manifest_share, "shares"),
       STRUCT(state, tree, "state"), PLAIN(resumed_from, "resumed_from"),
       STRUCT(description, description, "description"), STRUCT(origin, origin, "origin"),
       STRUCT(early_end, early_end, "early_end"), STRUCT(passes, passes, "passes"));
#undef SELF

static json_t *describe(const struct manifest *manifest)
{
    json_t *json = json_from_struct(&manifest_schema, manifest, JSON_SKIP_ZEROS);
    json_t *entries = json_object_get(json_object_get(json, "state"), "entries");
    for (uint32_t id = 0; id < manifest->state.entries_count; id++)
        if (manifest->state.entries[id].kind < ENTRY_TENSOR)
            json_object_del(json_array_get(entries, id), "dtype");
    /* So a manifest of the first release is written again as it was. */
    for (uint32_t i = 0; i < manifest->shares_count; i++)
        if (manifest->shares[i].frozen == 0)
            json_object_del(json_array_get(json_object_get(json, "shares"), i), "frozen");
    if (manifest->description.steps == 0)
        json_object_del(json, "description");
    if (manifest->origin.step == 0)
        json_object_del(json, "origin");
    if (manifest->early_end.cause == NOT_ENDED)
        json_object_del(json, "early_end");
    if (manifest->passes.largest == 0)
        json_object_del(json, "passes");
    if (manifest->job.first_start.workers == 0 && manifest->job.first_start.step == 0)
        json_object_del(json_object_get(json, "job"), "first_start");
    return json;
}

bool manifest_write(struct disk *disk, const char *folder,
                    const struct manifest_info *manifest_info, const struct tree *state,
                    uint64_t flat_size, struct error *error)
{
    const struct checkpoint *checkpoint = &manifest_info->checkpoint;
    uint32_t count = checkpoint->files_count;
    struct file_name names[MAX_SHARES];
    struct manifest_share shares[MAX_SHARES];
    uint64_t frozen_begin = tree_frozen_begin(state, flat_size);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t frozen = checkpoint->files[i].frozen;
        names[i] = share_file_name((struct share_id){checkpoint->id, i, count}, frozen);
        shares[i] = (struct manifest_share){names[i].text,
                                            checkpoint->files[i].size,
                                            checkpoint->files[i].hash,
                                            share_begin(frozen_begin, flat_size, i, count),
                                            share_begin(frozen_begin, flat_size, i + 1, count),
                                            frozen};
    }
    struct manifest manifest = {FORMAT_NAME,
                                frozen_begin < flat_size ? FROZEN_VERSION : FIRST_VERSION,
                                checkpoint->id,
                                manifest_info->spec,
                                manifest_info->threads,
                                shares,
                                count,
                                *state,
                                manifest_info->resumed_from,
                                manifest_info->description,
                                manifest_info->origin,
                                manifest_info->early_end,
                                manifest_info->passes};
    /* A resume may change the number of steps, so the description has it. */
    manifest.job.total_steps = 0;
    char *text = json_into_text(describe(&manifest), JSON_INDENT(1));
    text[strlen(text) - strlen("\n}")] = '\0';
    xreplace(&text, "%s" HASH_KEY, text);
    xreplace(&text, "%s" HASH_TAIL, text, XXH3_64bits(text, strlen(text)));
    bool ok =
        (strlen(text) <= MAX_MANIFEST ||
         FAIL(error,
              "the state has too many entries for a manifest; put them into fewer tensors")) &&
        disk_replace(disk, folder, MANIFEST_FILE, &(struct iovec){text, strlen(text)}, 1, error);
    free(text);
    return ok;
}

static bool checksum_holds(const char *text, size_t size)
{
    char tail[HASH_TAIL_SIZE + 1];
    if (size < HASH_TAIL_SIZE)
        return false;
    snprintf(tail, sizeof tail, HASH_TAIL, XXH3_64bits(text, size - HASH_TAIL_SIZE));
    return memcmp(text + size - HASH_TAIL_SIZE, tail, HASH_TAIL_SIZE) == 0;
}

static bool check(struct manifest *manifest, struct error *error)
{
    uint32_t count = manifest->shares_count;
    if (!tree_check(&manifest->state, &manifest->flat_size, error) ||
        !description_check(&manifest->description, error))
        return false;
    if (count == 0 || count > MAX_SHARES)
        return FAIL(error, "it has %u shares", count);
    EACH (segment, &manifest->job, segments)
        if (!segment_check(segment, error))
            return false;
    uint64_t size = manifest->flat_size;
    uint64_t frozen_begin = tree_frozen_begin(&manifest->state, size);
    for (uint32_t i = 0; i < count; i++) {
        const struct manifest_share *share = &manifest->shares[i];
        /* No other name is ever opened, so none can lead out of the folder. */
        if (strcmp(
                share->file,
                share_file_name((struct share_id){manifest->id, i, count}, share->frozen).text) !=
            0)
            return FAIL(error, "share %u has a file name that is not Paceline's", i);
        if (share->begin != share_begin(frozen_begin, size, i, count) ||
            (share->frozen != 0) != share_is_frozen(frozen_begin, size, i, count) ||
            share->end != share_begin(frozen_begin, size, i + 1, count) ||
            share->size < share->end - share->begin + sizeof(uint64_t) ||
            share->size > share->end - share->begin + sizeof(uint64_t) + MAX_HEADER)
            return FAIL(error, "share %u has a range or size that does not fit the state", i);
    }
    return true;
}

static enum condition parse(const char *text, size_t size, struct manifest *manifest,
                            struct arena *arena, struct error *error)
{
    error_set(error, "its checksum is wrong");
    if (!checksum_holds(text, size))
        return COPY_DAMAGED;
    json_t *json = json_loadb(text, size, JSON_REJECT_DUPLICATES, NULL);
    const char *format = json_string_value(json_object_get(json, "format"));
    json_int_t version = json_integer_value(json_object_get(json, "version"));
    enum condition condition = COPY_DAMAGED;
    *manifest = (struct manifest){0};
    error_set(error, "it is not a manifest of Paceline's");
    if (format != NULL && strcmp(format, FORMAT_NAME) == 0) {
        if (version > FORMAT_VERSION)
            condition = COPY_UNREADABLE;
        else if (version >= FIRST_VERSION &&
                 json_to_struct(&manifest_schema, json, manifest, arena, error) &&
                 check(manifest, error))
            condition = COPY_DURABLE;
    }
    json_decref(json);
    return condition;
}

enum condition manifest_read(struct disk *disk, const char *folder, struct manifest *manifest,
                             struct arena *arena, struct error *error)
{
    struct path path = path_format("%s/" MANIFEST_FILE, folder);
    uint64_t size;
    if (!disk->size(disk, path.text, &size, error))
        return COPY_UNREADABLE;
    if (size > MAX_MANIFEST) {
        error_set(error, "%s is %s", path.text,
                  size == NEVER ? "missing" : "damaged: it is too large to be a manifest");
        return size == NEVER ? COPY_MISSING : COPY_DAMAGED;
    }
    char *text = xcalloc(size, 1);
    enum condition condition = COPY_UNREADABLE;
    if (disk->read(disk, path.text, 0, text, size, error)) {
        condition = parse(text, size, manifest, arena, error);
        if (condition == COPY_DAMAGED)
            error_set(error, "%s is damaged: %s", path.text, error->text);
        if (condition == COPY_UNREADABLE)
            error_set(error, "%s is from a newer Paceline; upgrade this one", path.text);
    }
    free(text);
    return condition;
}
