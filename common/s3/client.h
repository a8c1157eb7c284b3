/* client.h: signed requests to a bucket, with fresh credentials, retries and clear errors. */
#ifndef PACE_COMMON_S3_CLIENT_H
#define PACE_COMMON_S3_CLIENT_H

#include "common/s3/http.h"

struct s3;

/* Reads no settings until the first request. `on_wait` is as for http_new(). */
struct s3 *s3_new(void (*on_wait)(void));
void s3_free(struct s3 *s3);

struct s3_call {
    const char *method;
    const char *path; /* As in s3://bucket/key. Without a key, the call is about the bucket. */
    char *query;      /* Encoded and sorted, or NULL. Owned, as is `header`. */
    char *header;     /* One more, or NULL. */
    struct body body;
    struct iovec into;
    const char *expected; /* The code of an error that is an answer, such as "NoSuchKey". */
    bool may_be_quiet;    /* As in struct http_request. */
    struct http_response response;
    /* The client's own. */
    unsigned attempts;
    uint64_t start_at_ms; /* NEVER while it is under way, and once it is done. */
    bool has_renewed;
};

/* Runs some of the calls at a time, and gives up on all if one fails. The error has the cause and
 * the remedy, and leaves it to the caller to say what could not be done. */
bool s3_run(struct s3 *s3, struct s3_call *calls, size_t count, struct error *error);

void s3_call_clear(struct s3_call *call);

/* Whether the last failure was the server's clear refusal, which waiting would not change. */
bool s3_was_refused(const struct s3 *s3);

/* The key in a path, which is "" for the bucket itself. */
const char *s3_key(const char *path);

/* Asks no server. */
bool s3_path_is_valid(const char *path, struct error *error);

#endif
