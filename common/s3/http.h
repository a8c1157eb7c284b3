/* http.h: HTTP requests through libcurl, several at a time on the caller's thread. */
#ifndef PACE_COMMON_S3_HTTP_H
#define PACE_COMMON_S3_HTTP_H

#include <sys/uio.h>

#include "common/util/error.h"
#include "common/util/string_list.h"

/* A range of some pieces of memory that are laid end to end. */
struct body {
    const struct iovec *parts;
    uint64_t offset, size;
};

/* The bytes that lie together from `at` on, which must be inside the body. */
struct iovec body_piece(struct body body, uint64_t at);

struct http_request {
    const char *method, *url;
    const struct strings *headers; /* Each is "Name: value". May be NULL. */
    struct body body;
    struct iovec into;     /* Takes the body of a success. Without it, that is kept as text. */
    const char *ca_bundle; /* NULL for the system's certificates. */
    bool may_be_quiet;     /* The server may work for minutes before it answers. */
    bool is_near;          /* It goes to this machine's own services: no proxy, and no patience. */
};

enum http_failure { HTTP_ANSWERED, HTTP_NO_ANSWER, HTTP_UNTRUSTED, HTTP_TOO_LONG };

struct http_response {
    enum http_failure failure;
    char *cause; /* Of a failure. */
    long status;
    char *text;  /* Never NULL. */
    size_t size; /* Of the text, or of what went `into`. */
    struct strings headers;
};

/* "" if there is none. */
const char *http_header(const struct http_response *response, const char *name);

static inline bool http_is_success(const struct http_response *response)
{
    return response->failure == HTTP_ANSWERED && response->status / 100 == 2;
}

void http_response_clear(struct http_response *response);

struct http;

/* `on_wait` is called about once a second during requests, each of which has its own deadlines. It
 * may be NULL. */
struct http *http_new(void (*on_wait)(void));
void http_free(struct http *http);

/* Borrows the body, `into` and `response` until http_await() has returned the last. */
void http_start(struct http *http, const struct http_request *request,
                struct http_response *response);

/* Returns the response of the next request that ends, or NULL at the deadline. */
struct http_response *http_await(struct http *http, uint64_t deadline_ms);

/* Gives up the requests that are under way. Their responses must still be cleared. */
void http_cancel(struct http *http);

/* For the only request under way. The caller clears the response. */
struct http_response http_ask(struct http *http, const struct http_request *request);

/* The text with all but letters, digits, "-._~" and perhaps "/" as %XX. The caller frees it. */
char *http_encode(const char *text, bool keeps_slashes);

/* The reverse, in which "+" is a space. */
char *http_decode(const char *text);

struct url_parts {
    bool is_tls;
    struct strbuf host, authority, path; /* The path has no slash at its end. */
};

/* False unless it is an http or https URL without a user. */
bool http_split_url(const char *url, struct url_parts *parts);

#endif
