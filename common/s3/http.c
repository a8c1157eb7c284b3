#include "common/s3/http.h"

#include <curl/curl.h>
#include <string.h>
#include <strings.h>
#include <utlist.h>

#include "common/os/clock.h"
#include "common/util/xalloc.h"

enum {
    CONNECT_SECONDS = 10,
    STALL_SECONDS = 20,
    NEAR_SECONDS = 2,
    QUIET_SECONDS = 600,
    /* A request may take this long, and more for its size. */
    LEAST_SECONDS = 60,
    SLOWEST_BYTES_PER_SECOND = 16000,
    WAIT_REPORT_MS = 1000,
    MOST_HEADERS = 200,
};

#define MOST_TEXT (256 * MIB)
#define BUFFER_BYTES (512 * KIB)

struct transfer {
    CURL *easy;
    struct curl_slist *headers;
    struct body body;
    uint64_t sent;
    struct iovec into;
    struct http_response *response;
    char cause[CURL_ERROR_SIZE];
    struct transfer *prev, *next;
};

struct http {
    CURLM *multi; /* It keeps the connections between requests. */
    struct transfer *transfers;
    void (*on_wait)(void);
    uint64_t reported_at_ms;
};

struct iovec body_piece(struct body body, uint64_t at)
{
    uint64_t offset = body.offset + at;
    for (; offset >= body.parts->iov_len; body.parts++)
        offset -= body.parts->iov_len;
    return (struct iovec){(char *)body.parts->iov_base + offset,
                          min_u64(body.parts->iov_len - offset, body.size - at)};
}

const char *http_header(const struct http_response *response, const char *name)
{
    size_t length = strlen(name);
    EACH (line, &response->headers, items)
        if (strncasecmp(*line, name, length) == 0 && (*line)[length] == ':')
            return *line + length + 1 + strspn(*line + length + 1, " \t");
    return "";
}

void http_response_clear(struct http_response *response)
{
    free(response->cause);
    free(response->text);
    strings_clear(&response->headers);
    *response = (struct http_response){0};
}

struct http *http_new(void (*on_wait)(void))
{
    struct http *http = xcalloc(1, sizeof *http);
    curl_global_init(CURL_GLOBAL_DEFAULT);
    *http = (struct http){or_abort(curl_multi_init()), .on_wait = on_wait};
    return http;
}

static void end_transfer(struct http *http, struct transfer *transfer)
{
    curl_multi_remove_handle(http->multi, transfer->easy);
    curl_easy_cleanup(transfer->easy);
    curl_slist_free_all(transfer->headers);
    DL_DELETE(http->transfers, transfer);
    free(transfer);
}

void http_cancel(struct http *http)
{
    while (http->transfers != NULL)
        end_transfer(http, http->transfers);
}

void http_free(struct http *http)
{
    http_cancel(http);
    curl_multi_cleanup(http->multi);
    free(http);
}

static size_t give_body(char *bytes, size_t unit, size_t count, void *context)
{
    struct transfer *transfer = context;
    if (transfer->sent == transfer->body.size)
        return 0;
    struct iovec piece = body_piece(transfer->body, transfer->sent);
    size_t size = min_u64(unit * count, piece.iov_len);
    memcpy(bytes, piece.iov_base, size);
    transfer->sent += size;
    return size;
}

/* libcurl sends a request again if the server has closed a connection that it had kept. */
static int seek_body(void *context, curl_off_t offset, int origin)
{
    (void)origin;
    ((struct transfer *)context)->sent = (uint64_t)offset;
    return CURL_SEEKFUNC_OK;
}

static size_t take_body(char *bytes, size_t unit, size_t count, void *context)
{
    struct transfer *transfer = context;
    struct http_response *response = transfer->response;
    size_t size = unit * count;
    curl_easy_getinfo(transfer->easy, CURLINFO_RESPONSE_CODE, &response->status);
    bool is_text = transfer->into.iov_base == NULL || response->status / 100 != 2;
    if (response->size + size > (is_text ? MOST_TEXT : transfer->into.iov_len))
        return 0;
    if (is_text) {
        response->text = or_abort(realloc(response->text, response->size + size + 1));
        response->text[response->size + size] = '\0';
    }
    memcpy((is_text ? response->text : (char *)transfer->into.iov_base) + response->size, bytes,
           size);
    response->size += size;
    return size;
}

static size_t take_header(char *line, size_t unit, size_t count, void *context)
{
    struct strings *headers = &((struct transfer *)context)->response->headers;
    size_t length = unit * count;
    while (length > 0 && strchr("\r\n ", line[length - 1]) != NULL)
        length--;
    if (headers->items_count < MOST_HEADERS)
        strings_add(headers, "%.*s", (int)length, line);
    return unit * count;
}

/* A connection that is kept open must not pass to child processes. */
static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *peer)
{
    (void)context;
    (void)purpose;
    return socket(peer->family, peer->socktype | SOCK_CLOEXEC, peer->protocol);
}

void http_start(struct http *http, const struct http_request *request,
                struct http_response *response)
{
    struct transfer *transfer = xcalloc(1, sizeof *transfer);
    CURL *easy = or_abort(curl_easy_init());
    *response = (struct http_response){.text = xcalloc(1, 1)};
    *transfer =
        (struct transfer){easy, .body = request->body, .into = request->into, .response = response};
    for (uint32_t i = 0; request->headers != NULL && i < request->headers->items_count; i++)
        transfer->headers =
            or_abort(curl_slist_append(transfer->headers, request->headers->items[i]));
    curl_easy_setopt(easy, CURLOPT_URL, request->url);
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, transfer->headers);
    /* HTTP/2 would put all the parts of an object on one connection. */
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, transfer->cause);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    uint64_t seconds =
        LEAST_SECONDS + (request->body.size + request->into.iov_len) / SLOWEST_BYTES_PER_SECOND;
    curl_easy_setopt(easy, CURLOPT_TIMEOUT, request->may_be_quiet ? QUIET_SECONDS : (long)seconds);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, request->may_be_quiet ? 0L : 1L);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, transfer);
    if (request->method[0] == 'P') {
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request->body.size);
        curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, (long)BUFFER_BYTES);
        curl_easy_setopt(easy, CURLOPT_READFUNCTION, give_body);
        curl_easy_setopt(easy, CURLOPT_READDATA, transfer);
        curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, seek_body);
        curl_easy_setopt(easy, CURLOPT_SEEKDATA, transfer);
    }
    if (request->ca_bundle != NULL) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, request->ca_bundle);
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    }
    if (request->is_near) {
        curl_easy_setopt(easy, CURLOPT_NOPROXY, "*");
        curl_easy_setopt(easy, CURLOPT_TIMEOUT, (long)NEAR_SECONDS);
    }
    DL_APPEND(http->transfers, transfer);
    if (curl_multi_add_handle(http->multi, easy) != CURLM_OK)
        out_of_memory();
}

static struct http_response *finish(struct http *http, CURL *easy, CURLcode code)
{
    struct transfer *transfer;
    DL_SEARCH_SCALAR(http->transfers, transfer, easy, easy);
    if (transfer == NULL)
        return NULL;
    struct http_response *response = transfer->response;
    curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &response->status);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        response->failure = HTTP_UNTRUSTED;
    else if (code != CURLE_OK)
        response->failure = code == CURLE_WRITE_ERROR ? HTTP_TOO_LONG : HTTP_NO_ANSWER;
    if (code != CURLE_OK)
        response->cause =
            xformat("%s", transfer->cause[0] != '\0' ? transfer->cause : curl_easy_strerror(code));
    end_transfer(http, transfer);
    return response;
}

struct http_response *http_await(struct http *http, uint64_t deadline_ms)
{
    for (;;) {
        int count;
        curl_multi_perform(http->multi, &count);
        const CURLMsg *news = curl_multi_info_read(http->multi, &count);
        if (http->on_wait != NULL && clock_now_ms() >= http->reported_at_ms + WAIT_REPORT_MS) {
            http->reported_at_ms = clock_now_ms();
            http->on_wait();
        }
        if (news != NULL)
            return finish(http, news->easy_handle, news->data.result);
        if (clock_now_ms() >= deadline_ms)
            return NULL;
        int timeout = clock_timeout(min_u64(deadline_ms, clock_now_ms() + WAIT_REPORT_MS));
        curl_multi_poll(http->multi, NULL, 0, timeout, NULL);
    }
}

struct http_response http_ask(struct http *http, const struct http_request *request)
{
    struct http_response response;
    http_start(http, request, &response);
    http_await(http, NEVER);
    return response;
}

char *http_encode(const char *text, bool keeps_slashes)
{
    char *encoded = xformat("%s", "");
    while (*text != '\0') {
        int length = (int)strcspn(text, keeps_slashes ? "/" : "");
        char *piece = length == 0 ? NULL : or_abort(curl_easy_escape(NULL, text, length));
        xreplace(&encoded, "%s%s", encoded, piece == NULL ? "/" : piece);
        text += piece == NULL ? 1 : length;
        curl_free(piece);
    }
    return encoded;
}

char *http_decode(const char *text)
{
    char *copy = xformat("%s", text);
    for (char *plus = copy; (plus = strchr(plus, '+')) != NULL;)
        *plus = ' ';
    char *decoded = or_abort(curl_easy_unescape(NULL, copy, 0, NULL));
    xreplace(&copy, "%s", decoded);
    curl_free(decoded);
    return copy;
}

static struct strbuf part_of(CURLU *url, CURLUPart which)
{
    struct strbuf part = {""};
    char *text = NULL;
    if (curl_url_get(url, which, &text, CURLU_NO_DEFAULT_PORT) == CURLUE_OK)
        strbuf_set(&part, "%s", text);
    curl_free(text);
    return part;
}

bool http_split_url(const char *text, struct url_parts *parts)
{
    CURLU *url = or_abort(curl_url());
    bool ok = curl_url_set(url, CURLUPART_URL, text, CURLU_DISALLOW_USER) == CURLUE_OK;
    struct strbuf scheme = part_of(url, CURLUPART_SCHEME);
    struct strbuf port = part_of(url, CURLUPART_PORT);
    parts->is_tls = strcmp(scheme.text, "https") == 0;
    parts->host = part_of(url, CURLUPART_HOST);
    parts->path = part_of(url, CURLUPART_PATH);
    strbuf_set(&parts->authority, "%s%s%s", parts->host.text, port.text[0] == '\0' ? "" : ":",
               port.text);
    for (size_t end = strlen(parts->path.text); end > 0 && parts->path.text[end - 1] == '/';)
        parts->path.text[--end] = '\0';
    curl_url_cleanup(url);
    return ok && (parts->is_tls || strcmp(scheme.text, "http") == 0);
}
