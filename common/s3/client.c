#include "common/s3/client.h"

#include <curl/curl.h>
#include <string.h>

#include "common/os/clock.h"
#include "common/s3/credentials.h"
#include "common/s3/xml.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    AT_A_TIME = 8,
    /* The pauses between a call's attempts add up to some 5 seconds. */
    MOST_ATTEMPTS = 8,
    FIRST_PAUSE_MS = 50,
    /* After this long, a call that fails gets no further attempt. */
    SILENCE_LIMIT_MS = 30000,
    RENEW_BEFORE_SECONDS = 300,
    RENEW_AGAIN_SECONDS = 10,
    MOST_SKEW_SECONDS = 300,
    MOST_PREFIX_BYTES = 800,
};

struct s3 {
    struct http *http;
    struct http *for_credentials; /* They may be renewed while calls are under way. */
    struct profiles profiles;
    struct credentials credentials;
    time_t renew_at;
    /* Without a region in the settings, the server says where each bucket is. */
    struct strbuf found_region, found_for;
    struct url_parts endpoint;
    bool was_refused;
};

struct s3 *s3_new(void (*on_wait)(void))
{
    struct s3 *s3 = xcalloc(1, sizeof *s3);
    *s3 = (struct s3){http_new(on_wait), http_new(on_wait)};
    return s3;
}

void s3_free(struct s3 *s3)
{
    http_free(s3->http);
    http_free(s3->for_credentials);
    profiles_clear(&s3->profiles);
    credentials_clear(&s3->credentials);
    free(s3);
}

bool s3_was_refused(const struct s3 *s3)
{
    return s3->was_refused;
}

void s3_call_clear(struct s3_call *call)
{
    free(call->query);
    free(call->header);
    http_response_clear(&call->response);
    *call = (struct s3_call){0};
}

static struct strbuf bucket_of(const char *path)
{
    struct strbuf bucket;
    path += strlen(BUCKET_SCHEME);
    strbuf_set(&bucket, "%.*s", (int)strcspn(path, "/"), path);
    return bucket;
}

const char *s3_key(const char *path)
{
    const char *slash = strchr(path + strlen(BUCKET_SCHEME), '/');
    return slash == NULL ? "" : slash + 1;
}

#define PLAIN_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

bool s3_path_is_valid(const char *path, struct error *error)
{
    struct strbuf bucket = bucket_of(path);
    struct path key = path_format("/%s/", s3_key(path));
    size_t known = strspn(bucket.text, PLAIN_LETTERS "._ABCDEFGHIJKLMNOPQRSTUVWXYZ");
    if (known == 0 || bucket.text[known] != '\0' || bucket.text[0] == '.')
        return FAIL(error, "a bucket's name has only letters, digits, '.' and '-'; give the place "
                           "as s3://BUCKET/PREFIX, and a server's address in AWS_ENDPOINT_URL");
    if (strlen(s3_key(path)) > MOST_PREFIX_BYTES || !text_is_utf8(path))
        return FAIL(error, "a prefix in a bucket must be UTF-8 of at most %d bytes; choose another",
                    MOST_PREFIX_BYTES);
    return s3_key(path)[0] == '\0' ||
           !(strstr(key.text, "//") || strstr(key.text, "/./") || strstr(key.text, "/../")) ||
           FAIL(error,
                "servers differ in what they make of '//', '.' and '..' in %s; leave those out",
                path);
}

/* The files are read again too, since a tool may have put new keys there. Keys that still hold are
 * kept if no new ones can be had. */
static bool renew(struct s3 *s3, struct error *error)
{
    struct profiles profiles;
    struct credentials found = {0};
    time_t now = time(NULL);
    if (!profiles_load(&profiles, error) ||
        !credentials_find(&profiles, s3->for_credentials, &found, error)) {
        profiles_clear(&profiles);
        s3->renew_at = now + RENEW_AGAIN_SECONDS;
        return s3->credentials.expires_at > now;
    }
    profiles_clear(&s3->profiles);
    credentials_clear(&s3->credentials);
    s3->profiles = profiles;
    s3->credentials = found;
    time_t life = found.expires_at - now;
    s3->renew_at = life > 2L * RENEW_BEFORE_SECONDS ? found.expires_at - RENEW_BEFORE_SECONDS
                                                    : now + (life > 0 ? life / 2 : 0) + 1;
    return true;
}

static bool has_keys(struct s3 *s3, struct error *error)
{
    bool is_due = s3->credentials.expires_at != 0 && time(NULL) >= s3->renew_at;
    return (s3->credentials.keys.id != NULL && !is_due) || renew(s3, error);
}

static const char *region_of(const struct s3 *s3, const char *bucket)
{
    if (profiles_region(&s3->profiles) != NULL)
        return profiles_region(&s3->profiles);
    return strcmp(s3->found_for.text, bucket) == 0 ? s3->found_region.text : DEFAULT_REGION;
}

/* AWS wants the bucket in the host's name, where a certificate can cover it. Other servers seldom
 * have such names. */
static bool is_in_host(const struct s3 *s3, const char *bucket, bool is_custom)
{
    const char *style = profiles_get(&s3->profiles, s3->profiles.chosen, "s3.addressing_style");
    return bucket[strspn(bucket, PLAIN_LETTERS)] == '\0' &&
           (style == NULL || strcmp(style, "auto") == 0 ? !is_custom
                                                        : strcmp(style, "virtual") == 0);
}

static bool start_call(struct s3 *s3, struct s3_call *call, struct error *error)
{
    struct strbuf bucket = bucket_of(call->path);
    bool is_custom;
    if (!has_keys(s3, error) || !profiles_endpoint(&s3->profiles, "s3", region_of(s3, bucket.text),
                                                   &s3->endpoint, &is_custom, error))
        return false;
    bool in_host = is_in_host(s3, bucket.text, is_custom);
    char *key = http_encode(s3_key(call->path), true);
    char *authority = xformat("%s%s%s", in_host ? bucket.text : "", in_host ? "." : "",
                              s3->endpoint.authority.text);
    char *path = xformat("%s/%s%s%s", s3->endpoint.path.text, in_host ? "" : bucket.text,
                         in_host || key[0] == '\0' ? "" : "/", key);
    const char *query = call->query == NULL ? "" : call->query;
    char *url = xformat("http%s://%s%s%s%s", s3->endpoint.is_tls ? "s" : "", authority, path,
                        query[0] == '\0' ? "" : "?", query);
    struct strings headers = {0};
    signature_add(&(struct signed_parts){call->method, authority, path, query, call->body,
                                         region_of(s3, bucket.text), "s3", time(NULL)},
                  &s3->credentials.keys, &headers);
    if (call->header != NULL)
        strings_add(&headers, "%s", call->header);
    const char *bundle = profiles_setting(&s3->profiles, "AWS_CA_BUNDLE", "ca_bundle");
    struct path bundle_path = profiles_path(bundle == NULL ? "" : bundle);
    http_response_clear(&call->response);
    http_start(s3->http,
               &(struct http_request){call->method, url, &headers, call->body, call->into,
                                      bundle == NULL ? NULL : bundle_path.text, call->may_be_quiet},
               &call->response);
    call->attempts++;
    call->start_at_ms = NEVER;
    strings_clear(&headers);
    free(key);
    free(authority);
    free(path);
    free(url);
    return true;
}

/* What a server says in an error. */
struct complaint {
    struct strbuf code, message, region;
    long skew; /* How many seconds this machine's clock is ahead. */
};

static struct complaint read_complaint(const struct s3 *s3, const struct http_response *response)
{
    struct complaint complaint;
    json_t *xml = xml_parse(response->text);
    json_t *error = xml_child(xml, "Error");
    const char *region = http_header(response, "x-amz-bucket-region");
    time_t date = curl_getdate(http_header(response, "Date"), NULL);
    char *message = xformat("%s", xml_text(error, "Message"));
    credentials_hide(&s3->credentials, message);
    strbuf_set(&complaint.code, "%.64s", text_sanitized(xml_text(error, "Code")).text);
    strbuf_set(&complaint.message, "%.200s", text_sanitized(message).text);
    text_repair_utf8(complaint.code.text);
    text_repair_utf8(complaint.message.text);
    strbuf_set(&complaint.region, "%s",
               text_sanitized(region[0] != '\0' ? region : xml_text(error, "Region")).text);
    complaint.skew = date < 0 ? 0 : time(NULL) - date;
    free(message);
    json_decref(xml);
    return complaint;
}

static bool is_one_of(const struct strbuf *code, const char *codes)
{
    struct strbuf word;
    strbuf_set(&word, " %s ", code->text);
    return strstr(codes, word.text) != NULL;
}

#define WRONG_KEYS " InvalidAccessKeyId SignatureDoesNotMatch InvalidToken "
#define OLD_KEYS " ExpiredToken TokenRefreshRequired "
#define WRONG_REGION                                                                               \
    " PermanentRedirect TemporaryRedirect AuthorizationHeaderMalformed InvalidRegion "             \
    "IllegalLocationConstraintException "
/* The last two are about bytes that were damaged on their way. */
#define PASSING " RequestTimeout OperationAborted IncompleteBody BadDigest "

static void explain(const struct s3 *s3, const struct s3_call *call,
                    const struct complaint *complaint, struct error *error)
{
    const struct http_response *response = &call->response;
    const char *server = s3->endpoint.authority.text;
    const char *source = s3->credentials.source.text;
    const struct strbuf *code = &complaint->code;
    struct strbuf bucket = bucket_of(call->path);
    if (response->failure == HTTP_UNTRUSTED)
        error_set(error,
                  "the certificate of %s cannot be trusted (%s); name the file of its authority "
                  "in AWS_CA_BUNDLE",
                  server, response->cause);
    else if (response->failure == HTTP_TOO_LONG)
        error_set(error, "%s sends more than was asked for; check that it is an S3 server", server);
    else if (response->failure != HTTP_ANSWERED)
        error_set(error, "%s does not answer (%s); check the network and AWS_ENDPOINT_URL", server,
                  response->cause);
    else if (is_one_of(code, " RequestTimeTooSkewed ") ||
             (response->status == 403 && labs(complaint->skew) > MOST_SKEW_SECONDS))
        error_set(error, "this machine's clock is %ld seconds %s that of %s; set it, as with NTP",
                  labs(complaint->skew), complaint->skew > 0 ? "ahead of" : "behind", server);
    else if (is_one_of(code, WRONG_REGION) && complaint->region.text[0] != '\0')
        error_set(error, "the bucket %s is in the region %s, not %s; set AWS_REGION to that",
                  bucket.text, complaint->region.text, region_of(s3, bucket.text));
    else if (is_one_of(code, WRONG_KEYS))
        error_set(error, "%s does not accept the %s from %s; check the credentials", server,
                  strstr(code->text, "Signature") != NULL ? "secret key"
                  : strstr(code->text, "Token") != NULL   ? "session token"
                                                          : "access key",
                  source);
    else if (is_one_of(code, OLD_KEYS))
        error_set(error,
                  "the credentials from %s have expired; give new ones, or a source that renews "
                  "them, such as a role",
                  source);
    else if (is_one_of(code, " NoSuchBucket "))
        error_set(error, "%s has no bucket %s; make it, or check its name and AWS_ENDPOINT_URL",
                  server, bucket.text);
    else if (is_one_of(code, " AccessDenied "))
        error_set(error,
                  "the credentials from %s are not allowed that; let them list the bucket, and "
                  "get, put and delete below the prefix",
                  source);
    else
        error_set(error, "%s answers with status %ld %s %s; check the server, and AWS_ENDPOINT_URL",
                  server, response->status, code->text, complaint->message.text);
}

enum verdict { DONE, AGAIN, PASSING_FAULT, REFUSED };

static enum verdict judge(struct s3 *s3, struct s3_call *call, struct error *error)
{
    const struct http_response *response = &call->response;
    /* The end of a multipart upload may report its error under the status of a success. */
    if (http_is_success(response) && strcmp(call->method, "POST") != 0)
        return DONE;
    struct complaint complaint = read_complaint(s3, response);
    struct strbuf bucket = bucket_of(call->path);
    if (http_is_success(response)
            ? complaint.code.text[0] == '\0'
            : call->expected != NULL && is_one_of(&complaint.code, call->expected))
        return DONE;
    explain(s3, call, &complaint, error);
    if (response->failure == HTTP_NO_ANSWER || http_is_success(response) ||
        response->status == 429 || (response->status >= 500 && response->status != 501) ||
        is_one_of(&complaint.code, PASSING))
        return PASSING_FAULT;
    if (is_one_of(&complaint.code, WRONG_REGION) && profiles_region(&s3->profiles) == NULL &&
        complaint.region.text[0] != '\0') {
        s3->found_region = complaint.region;
        s3->found_for = bucket;
        return AGAIN;
    }
    if (!is_one_of(&complaint.code, WRONG_KEYS OLD_KEYS " AccessDenied ") || call->has_renewed)
        return REFUSED;
    call->has_renewed = true;
    return renew(s3, error) ? AGAIN : REFUSED;
}

bool s3_run(struct s3 *s3, struct s3_call *calls, size_t count, struct error *error)
{
    size_t running = 0;
    size_t done = 0;
    uint64_t succeeded_at_ms = clock_now_ms();
    bool ok = true;
    s3->was_refused = false;
    while (ok && done < count) {
        uint64_t next_ms = NEVER;
        for (size_t i = 0; ok && i < count && running < AT_A_TIME; i++) {
            bool is_due = calls[i].start_at_ms <= clock_now_ms();
            ok = !is_due || start_call(s3, &calls[i], error);
            running += is_due;
            next_ms = min_u64(next_ms, calls[i].start_at_ms);
        }
        struct http_response *response =
            ok ? http_await(s3->http, running < AT_A_TIME ? next_ms : NEVER) : NULL;
        if (response == NULL)
            continue;
        struct s3_call *call = (void *)((char *)response - offsetof(struct s3_call, response));
        enum verdict verdict = judge(s3, call, error);
        uint64_t pause_ms = verdict == AGAIN ? 0 : (uint64_t)FIRST_PAUSE_MS << (call->attempts - 1);
        running--;
        if (verdict == DONE) {
            done++;
            succeeded_at_ms = clock_now_ms();
            continue;
        }
        s3->was_refused = verdict == REFUSED;
        ok = verdict != REFUSED && call->attempts < MOST_ATTEMPTS &&
             clock_now_ms() < succeeded_at_ms + SILENCE_LIMIT_MS;
        /* Machines that have failed together must not come back together. */
        call->start_at_ms = clock_now_ms() + pause_ms / 2 + random_id() % (pause_ms / 2 + 1);
    }
    http_cancel(s3->http);
    return ok;
}
