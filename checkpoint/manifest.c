#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "checkpoint/format.h"
#include "common/folder.h"
#include "common/json.h"
#include "common/must.h"

#define FORMAT_NAME "paceline-checkpoint"
#define MAX_MANIFEST (256 * MIB)

/* A later format gets the next number, and this one stays readable. */
enum { FORMAT_VERSION = 1 };

/* The file ends with the hash of everything before the hash's own digits. */
#define HASH_KEY ",\n \"checksum\": \""
#define HASH_TAIL "%016" PRIx64 "\"\n}\n"
enum { HASH_TAIL_SIZE = 20 };

#define SELF struct manifest_share
SCHEMA(manifest_share, PLAIN(file), PLAIN(size), HEX(hash), PLAIN(begin), PLAIN(end));
#undef SELF
#define SELF struct manifest
SCHEMA(manifest, PLAIN(format), PLAIN(version), STRUCT(id, save_id), STRUCT(job, spec),
       LIST(shares, manifest_share), STRUCT(state, tree));
#undef SELF

static json_t *describe(const struct manifest *manifest)
{
    json_t *json = json_from_struct(&manifest_schema, manifest, JSON_SKIP_ZEROS);
    json_t *entries = json_object_get(json_object_get(json, "state"), "entries");
    for (uint32_t id = 0; id < manifest->state.entries_count; id++)
        if (manifest->state.entries[id].kind < ENTRY_TENSOR)
            json_object_del(json_array_get(entries, id), "dtype");
    return json;
}

bool manifest_write(struct disk *disk, const char *folder, const struct seal *seal,
                    const struct tree *state, uint64_t image_size, struct error *error)
{
    const struct checkpoint *checkpoint = &seal->checkpoint;
    uint32_t count = checkpoint->files_count;
    struct file_name names[MAX_SHARES];
    struct manifest_share shares[MAX_SHARES];
    for (uint32_t i = 0; i < count; i++) {
        names[i] = share_file_name(i, count);
        shares[i] = (struct manifest_share){
            names[i].text, checkpoint->files[i].size, checkpoint->files[i].hash,
            share_begin(image_size, i, count), share_begin(image_size, i + 1, count)};
    }
    struct manifest manifest = {FORMAT_NAME, FORMAT_VERSION, checkpoint->id, seal->spec,
                                shares,      count,          *state};
    char *text = json_into_text(describe(&manifest), JSON_INDENT(1));
    text[strlen(text) - strlen("\n}")] = '\0';
    must_replace(&text, "%s" HASH_KEY, text);
    must_replace(&text, "%s" HASH_TAIL, text, XXH3_64bits(text, strlen(text)));
    bool ok =
        disk_publish(disk, folder, MANIFEST_FILE, &(struct iovec){text, strlen(text)}, 1, error);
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
    uint64_t image_size;
    uint64_t next = 0;
    if (strcmp(manifest->format, FORMAT_NAME) != 0 || manifest->version != FORMAT_VERSION)
        return FAIL(error,
                    "its format is not version %d of Paceline's; a newer Paceline may read it",
                    FORMAT_VERSION);
    if (!tree_check(&manifest->state, &image_size, error))
        return false;
    for (uint32_t i = 0; i < manifest->shares_count; i++) {
        const struct manifest_share *share = &manifest->shares[i];
        if (strcmp(share->file, share_file_name(i, manifest->shares_count).text) != 0 ||
            share->begin != next || share->end < next || share->size < share->end - share->begin)
            return FAIL(error, "share %u has a wrong name or range", i);
        next = share->end;
    }
    return (next == image_size && manifest->shares_count > 0 &&
            manifest->shares_count <= MAX_SHARES) ||
           FAIL(error, "its shares do not cover the state");
}

static bool parse(const char *text, size_t size, struct manifest *manifest, struct arena *arena,
                  struct error *error)
{
    if (!checksum_holds(text, size))
        return FAIL(error, "its checksum is wrong");
    json_t *json = json_loadb(text, size, JSON_REJECT_DUPLICATES, NULL);
    *manifest = (struct manifest){0};
    bool ok = (json != NULL || FAIL(error, "it is not JSON")) &&
              json_to_struct(&manifest_schema, json, manifest, arena, error) &&
              check(manifest, error);
    json_decref(json);
    return ok;
}

enum reading manifest_read(struct disk *disk, const char *folder, struct manifest *manifest,
                           struct arena *arena, struct error *error)
{
    struct path path = path_format("%s/" MANIFEST_FILE, folder);
    uint64_t size;
    if (!disk->size(disk, path.text, &size, error))
        return READ_FAILED;
    if (size > MAX_MANIFEST) {
        error_set(error, "%s is too large to be a manifest", path.text);
        return READ_DAMAGED;
    }
    char *text = must_alloc(size, 1);
    enum reading reading = READ_FAILED;
    if (disk->read(disk, path.text, 0, text, size, error))
        reading = parse(text, size, manifest, arena, error) ? READ_SOUND : READ_DAMAGED;
    if (reading == READ_DAMAGED)
        error_set(error, "%s is damaged: %s", path.text, error->text);
    free(text);
    return reading;
}
