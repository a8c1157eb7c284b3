#include "common/s3/objects.h"

#include <string.h>

#include "common/s3/xml.h"
#include "common/util/path.h"
#include "common/util/xalloc.h"

#define PART_BYTES (8 * MIB)

enum { MOST_PARTS = 10000, MOST_PAGES = 1000 };

static bool failed(const char *verb, const char *path, struct error *error)
{
    return FAIL(error, "cannot %s %s: %s", verb, path, error->text);
}

static bool run_and_clear(struct s3 *s3, struct s3_call call, struct error *error)
{
    bool ok = s3_run(s3, &call, 1, error);
    s3_call_clear(&call);
    return ok;
}

static void free_calls(struct s3_call *calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        s3_call_clear(&calls[i]);
    free(calls);
}

/* Returns the answer's root element, which must have that name, or NULL. */
static json_t *ask(struct s3 *s3, struct s3_call call, const char *root, struct error *error)
{
    bool ok = s3_run(s3, &call, 1, error);
    json_t *document = ok ? xml_parse(call.response.text) : NULL;
    json_t *element = json_incref(xml_child(document, root));
    if (ok && element == NULL)
        error_set(error, "the answer is not that of an S3 server; check AWS_ENDPOINT_URL");
    json_decref(document);
    s3_call_clear(&call);
    return element;
}

/* Takes the query so far, which may be NULL. The caller adds the fields in their sorted order. */
static char *with_field(char *query, const char *name, const char *value)
{
    char *encoded = http_encode(value, false);
    xreplace(&query, "%s%s%s=%s", query == NULL ? "" : query, query == NULL ? "" : "&", name,
             encoded);
    free(encoded);
    return query;
}

/* Listings */

static struct path bucket_path(const char *path)
{
    return path_format("%.*s", (int)(s3_key(path) - path), path);
}

static void add_key(struct strings *keys, const json_t *page, const char *key)
{
    char *plain = strcmp(xml_text(page, "EncodingType"), "url") == 0 ? http_decode(key) : NULL;
    strings_add(keys, "%s", plain != NULL ? plain : key);
    free(plain);
}

static bool has_more(const json_t *page)
{
    return strcmp(xml_text(page, "IsTruncated"), "true") == 0;
}

static bool too_many_pages(struct error *error)
{
    return FAIL(error, "the listing has more than %d pages; give the job a prefix of its own",
                MOST_PAGES);
}

static bool list_keys(struct s3 *s3, const char *prefix, struct strings *keys, struct error *error)
{
    struct path bucket = bucket_path(prefix);
    json_t *page = NULL;
    const json_t *item;
    for (unsigned pages = 0; pages == 0 || has_more(page); pages++) {
        const char *token = xml_text(page, "NextContinuationToken");
        char *query = pages == 0 ? NULL : with_field(NULL, "continuation-token", token);
        query = with_field(with_field(query, "delimiter", "/"), "encoding-type", "url");
        query = with_field(with_field(query, "list-type", "2"), "prefix", s3_key(prefix));
        json_decref(page);
        page = ask(s3, (struct s3_call){"GET", bucket.text, query}, "ListBucketResult", error);
        if (page == NULL || pages == MOST_PAGES) {
            json_decref(page);
            return pages == MOST_PAGES && too_many_pages(error);
        }
        EACH_CHILD (item, page, "Contents")
            add_key(keys, page, xml_text(item, "Key"));
        EACH_CHILD (item, page, "CommonPrefixes")
            add_key(keys, page, xml_text(item, "Prefix"));
    }
    json_decref(page);
    return true;
}

bool s3_list(struct s3 *s3, const char *folder, struct strings *names, struct error *error)
{
    struct path prefix = path_format("%s/", folder);
    struct strings keys = {0};
    size_t length = strlen(s3_key(prefix.text));
    bool ok = list_keys(s3, prefix.text, &keys, error) || failed("list", folder, error);
    EACH (key, &keys, items) {
        /* To skip it would make a job's checkpoints look absent. */
        ok = ok && (strncmp(*key, s3_key(prefix.text), length) == 0 ||
                    FAIL(error,
                         "the server garbles the keys below %s; choose a prefix of only "
                         "letters, digits, '-' and '/'",
                         folder));
        /* Some tools make an empty object that stands for the folder itself. */
        if (ok && strcspn(*key + length, "/") > 0)
            strings_add(names, "%.*s", (int)strcspn(*key + length, "/"), *key + length);
    }
    strings_clear(&keys);
    return ok;
}

bool s3_list_uploads(struct s3 *s3, const char *prefix, struct strings *uploads,
                     struct error *error)
{
    struct path bucket = bucket_path(prefix);
    json_t *page = NULL;
    const json_t *item;
    for (unsigned pages = 0; pages == 0 || has_more(page); pages++) {
        char *query =
            pages == 0 ? NULL : with_field(NULL, "key-marker", xml_text(page, "NextKeyMarker"));
        query = with_field(query, "prefix", s3_key(prefix));
        if (pages > 0)
            query = with_field(query, "upload-id-marker", xml_text(page, "NextUploadIdMarker"));
        json_decref(page);
        page = ask(s3, (struct s3_call){"GET", bucket.text, with_field(query, "uploads", "")},
                   "ListMultipartUploadsResult", error);
        if (page == NULL || pages == MOST_PAGES) {
            json_decref(page);
            return (pages == MOST_PAGES ? too_many_pages(error) : s3_was_refused(s3)) ||
                   failed("list", prefix, error);
        }
        EACH_CHILD (item, page, "Upload") {
            const char *key = xml_text(item, "Key");
            if (strncmp(key, s3_key(prefix), strlen(s3_key(prefix))) != 0)
                continue;
            strings_add(uploads, "%s", key);
            strings_add(uploads, "%s", xml_text(item, "UploadId"));
        }
    }
    json_decref(page);
    return true;
}

/* Writing */

static bool abort_upload(struct s3 *s3, const char *path, const char *id, struct error *error)
{
    return run_and_clear(s3,
                         (struct s3_call){"DELETE", path, with_field(NULL, "uploadId", id),
                                          .expected = " NoSuchUpload AccessDenied "},
                         error);
}

bool s3_abort_uploads(struct s3 *s3, const char *path, struct error *error)
{
    struct strings uploads = {0};
    bool ok = s3_list_uploads(s3, path, &uploads, error);
    for (uint32_t i = 0; ok && i < uploads.items_count; i += 2)
        ok = strcmp(uploads.items[i], s3_key(path)) != 0 ||
             abort_upload(s3, path, uploads.items[i + 1], error) ||
             failed("abort an upload of", path, error);
    strings_clear(&uploads);
    return ok;
}

static bool complete_upload(struct s3 *s3, const char *id, const struct s3_call *parts,
                            size_t count, struct error *error)
{
    struct strings lines = {0};
    strings_add(&lines, "<CompleteMultipartUpload>");
    for (size_t i = 0; i < count; i++)
        strings_add(&lines, "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag></Part>", i + 1,
                    http_header(&parts[i].response, "ETag"));
    strings_add(&lines, "</CompleteMultipartUpload>");
    struct iovec *pieces = xcalloc(lines.items_count, sizeof *pieces);
    struct body body = {pieces};
    for (uint32_t i = 0; i < lines.items_count; body.size += pieces[i++].iov_len)
        pieces[i] = (struct iovec){lines.items[i], strlen(lines.items[i])};
    struct s3_call call = {"POST", parts->path, with_field(NULL, "uploadId", id), .body = body,
                           .may_be_quiet = true};
    uint64_t size;
    struct error ignored;
    bool ok = s3_run(s3, &call, 1, error) &&
              (strstr(call.response.text, "</CompleteMultipartUploadResult>") != NULL ||
               FAIL(error, "the server has not confirmed the upload; check the network"));
    /* An earlier attempt has done it, and its answer was lost. */
    if (call.attempts > 1 && call.response.status == 404)
        ok = s3_size(s3, parts->path, &size, &ignored) &&
             size == parts[count - 1].body.offset + parts[count - 1].body.size;
    s3_call_clear(&call);
    free(pieces);
    strings_clear(&lines);
    return ok;
}

static bool write_in_parts(struct s3 *s3, const char *path, struct body whole, struct error *error)
{
    json_t *upload = ask(s3, (struct s3_call){"POST", path, with_field(NULL, "uploads", "")},
                         "InitiateMultipartUploadResult", error);
    if (upload == NULL)
        return false;
    const char *id = xml_text(upload, "UploadId");
    uint64_t part = max_u64(PART_BYTES, round_up(divide_up(whole.size, MOST_PARTS), MIB));
    size_t count = divide_up(whole.size, part);
    struct s3_call *calls = xcalloc(count, sizeof *calls);
    for (size_t i = 0; i < count; i++)
        calls[i] = (struct s3_call){
            "PUT", path, with_field(xformat("partNumber=%zu", i + 1), "uploadId", id),
            .body = {whole.parts, i * part, min_u64(part, whole.size - i * part)}};
    bool ok = s3_run(s3, calls, count, error) && complete_upload(s3, id, calls, count, error);
    if (!ok)
        abort_upload(s3, path, id, &(struct error){0});
    free_calls(calls, count);
    json_decref(upload);
    return ok;
}

bool s3_write(struct s3 *s3, const char *path, const struct iovec *parts, size_t count,
              struct error *error)
{
    struct body whole = {parts};
    struct error ignored;
    for (size_t i = 0; i < count; i++)
        whole.size += parts[i].iov_len;
    if (whole.size <= PART_BYTES)
        return run_and_clear(s3, (struct s3_call){"PUT", path, .body = whole}, error) ||
               failed("write", path, error);
    if (!write_in_parts(s3, path, whole, error))
        return failed("write", path, error);
    /* Earlier attempts may have left some, and so may a request whose answer was lost. */
    s3_abort_uploads(s3, path, &ignored);
    return true;
}

bool s3_remove(struct s3 *s3, const char *path, struct error *error)
{
    return run_and_clear(s3, (struct s3_call){"DELETE", path, .expected = " NoSuchKey "}, error) ||
           failed("remove", path, error);
}

/* Reading */

static struct s3_call range_call(const char *path, uint64_t offset, void *bytes, size_t size)
{
    return (struct s3_call){
        "GET", path,
        .header = xformat("Range: bytes=%" PRIu64 "-%" PRIu64, offset, offset + size - 1),
        .into = {bytes, size}, .expected = " NoSuchKey InvalidRange "};
}

bool s3_read(struct s3 *s3, const char *path, uint64_t offset, void *bytes, size_t size,
             struct error *error)
{
    size_t count = divide_up(size, PART_BYTES);
    struct s3_call *calls = xcalloc(count, sizeof *calls);
    for (size_t i = 0, at = 0; i < count; i++, at += PART_BYTES)
        calls[i] =
            range_call(path, offset + at, (char *)bytes + at, min_u64(PART_BYTES, size - at));
    bool ok = s3_run(s3, calls, count, error) || failed("read", path, error);
    for (size_t i = 0; ok && i < count; i++)
        if (!http_is_success(&calls[i].response) || calls[i].response.size != calls[i].into.iov_len)
            ok = FAIL(error, "%s is %s", path,
                      calls[i].response.status == 404 ? "missing" : "cut short");
    free_calls(calls, count);
    return ok;
}

/* It asks for one byte, since the answer to a HEAD request cannot say what is wrong. */
bool s3_size(struct s3 *s3, const char *path, uint64_t *size, struct error *error)
{
    char first;
    struct s3_call call = range_call(path, 0, &first, 1);
    bool ok = s3_run(s3, &call, 1, error) || failed("find", path, error);
    const char *total = strchr(http_header(&call.response, "Content-Range"), '/');
    if (!ok || call.response.status == 404)
        *size = NEVER;
    else if (http_is_success(&call.response))
        *size = total != NULL ? strtoull(total + 1, NULL, 10) : call.response.size;
    else
        *size = 0;
    s3_call_clear(&call);
    return ok;
}
