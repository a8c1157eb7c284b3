/* signature.h: signs a request with AWS's Signature Version 4. libcurl does that as S3 wants it
 * only from 7.87 on, which Ubuntu 22.04 lacks. */
#ifndef PACE_COMMON_S3_SIGNATURE_H
#define PACE_COMMON_S3_SIGNATURE_H

#include <time.h>

#include "common/s3/http.h"

struct keys {
    char *id, *secret;
    char *token; /* NULL for lasting keys. */
};

struct signed_parts {
    const char *method, *authority;
    const char *path, *query; /* Both are encoded, and the query is sorted. */
    struct body body;
    const char *region, *service;
    time_t now;
};

/* Appends the headers. They hold a hash of the body, by which the server notices damage. */
void signature_add(const struct signed_parts *request, const struct keys *keys,
                   struct strings *headers);

#endif
