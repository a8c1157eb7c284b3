/* A place in a bucket. The record is one object, and its tag is that object's ETag. */
#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "common/os/clock.h"
#include "common/place/backend.h"
#include "common/s3/objects.h"
#include "common/util/xalloc.h"

#define UNMET_CONDITION " PreconditionFailed ConditionalRequestConflict NoSuchKey NotImplemented "

/* The caller clears the call. */
static bool get(struct place *place, struct s3_call *call, struct bytes *bytes, struct error *error)
{
    call->method = "GET";
    call->expected = " NoSuchKey ";
    if (!s3_run(place->s3, call, 1, error))
        return FAIL(error, "cannot read %s: %s", call->path, error->text);
    if (http_is_success(&call->response) &&
        !bytes_append(bytes, call->response.text, call->response.size))
        out_of_memory();
    return true;
}

static bool read_object(struct place *place, const char *path, struct bytes *bytes,
                        struct error *error)
{
    struct s3_call call = {.path = path};
    bool ok = get(place, &call, bytes, error);
    s3_call_clear(&call);
    return ok;
}

/* Both times are the server's, so no machine's clock matters. */
static uint64_t age_of(const struct http_response *response)
{
    time_t now = curl_getdate(http_header(response, "Date"), NULL);
    time_t written = curl_getdate(http_header(response, "Last-Modified"), NULL);
    return written < 0 || now <= written ? 0 : 1000 * (uint64_t)(now - written - 1);
}

static bool read_versioned(struct place *place, const char *path, struct bytes *bytes,
                           struct place_record *record, struct error *error)
{
    struct s3_call call = {.path = path};
    bool ok = get(place, &call, bytes, error);
    if (ok && http_is_success(&call.response)) {
        strbuf_set(&record->tag, "%s", http_header(&call.response, "ETag"));
        record->age_ms = age_of(&call.response);
        ok = record->tag.text[0] != '\0' ||
             FAIL(error, "the server gives no ETag for %s; check that it is an S3 server", path);
    }
    s3_call_clear(&call);
    return ok;
}

static bool read_record(struct place *place, struct bytes *bytes, struct place_record *record,
                        struct error *error)
{
    return read_versioned(place, path_format("%s/" RECORD_FILE, place->folder.text).text, bytes,
                          record, error);
}

enum swap { SWAP_DONE, SWAP_REFUSED, SWAP_FAILED };

static enum swap swap(struct place *place, const char *path, struct strbuf *tag, struct bytes bytes,
                      struct error *error)
{
    struct iovec whole = {bytes.data, bytes.size};
    struct s3_call call = {"PUT", path, .body = {&whole, 0, bytes.size},
                           .expected = UNMET_CONDITION};
    call.header = tag->text[0] == '\0' ? xformat("%s", "If-None-Match: *")
                                       : xformat("If-Match: %s", tag->text);
    enum swap result = !s3_run(place->s3, &call, 1, error) ? SWAP_FAILED
                       : http_is_success(&call.response)   ? SWAP_DONE
                                                           : SWAP_REFUSED;
    if (result == SWAP_DONE)
        strbuf_set(tag, "%s", http_header(&call.response, "ETag"));
    else
        error_set(error, "cannot write %s: %s", path,
                  result == SWAP_FAILED ? error->text : "the server refuses the write's condition");
    s3_call_clear(&call);
    return result;
}

static bool swap_record(struct place *place, struct strbuf *tag, struct bytes bytes,
                        struct error *error)
{
    return swap(place, path_format("%s/" RECORD_FILE, place->folder.text).text, tag, bytes,
                error) == SWAP_DONE;
}

/* A write whose answer was lost is refused when it is sent again, so each is judged by what the
 * object holds afterwards. Returns false if the server cannot be asked. */
static bool try_write(struct place *place, const char *path, struct strbuf tag, uint8_t byte,
                      struct place_record *after, bool *has_happened, struct error *error)
{
    struct bytes bytes = {0};
    *after = (struct place_record){0};
    bool ok = swap(place, path, &tag, (struct bytes){&byte, 1}, error) != SWAP_FAILED &&
              read_versioned(place, path, &bytes, after, error);
    *has_happened = bytes.size == 1 && bytes.data[0] == byte;
    free(bytes.data);
    return ok;
}

static bool check(struct place *place, struct error *error)
{
    struct path path = path_format("%s/.check-%016" PRIx64, place->folder.text, random_id());
    struct strbuf none = {""};
    struct place_record first;
    struct place_record later;
    bool made = false;
    bool made_twice = false;
    bool replaced = false;
    bool replaced_twice = false;
    bool ok = try_write(place, path.text, none, 'a', &first, &made, error) &&
              try_write(place, path.text, none, 'b', &later, &made_twice, error) &&
              try_write(place, path.text, first.tag, 'c', &later, &replaced, error) &&
              try_write(place, path.text, first.tag, 'd', &later, &replaced_twice, error) &&
              s3_remove(place->s3, path.text, error);
    return ok && ((made && replaced && !made_twice && !replaced_twice) ||
                  FAIL(error,
                       "the server of %s %s the conditions If-None-Match and If-Match of a write, "
                       "which keep two coordinators apart. Upgrade it, or use `paceline coord` and "
                       "`paceline node` with this place as their " SHARED_DIR_NAME,
                       place->path.text, made_twice || replaced_twice ? "ignores" : "refuses"));
}

static bool write_object(struct place *place, const char *path, struct bytes bytes,
                         struct error *error)
{
    return s3_write(place->s3, path, &(struct iovec){bytes.data, bytes.size}, 1, error);
}

static bool remove_object(struct place *place, const char *path, struct error *error)
{
    return s3_remove(place->s3, path, error);
}

static bool list(struct place *place, struct strings *names, struct error *error)
{
    return s3_list(place->s3, place->folder.text, names, error);
}

const struct place_backend bucket_backend = {check,        read_record,   swap_record, read_object,
                                             write_object, remove_object, list};
