/* credentials.h: finds keys where the AWS tools look, and in their order. No error holds a key. */
#ifndef PACE_COMMON_S3_CREDENTIALS_H
#define PACE_COMMON_S3_CREDENTIALS_H

#include "common/s3/profiles.h"
#include "common/s3/signature.h"

struct credentials {
    struct keys keys;     /* The id is NULL while there are none. */
    time_t expires_at;    /* 0 if that is not known. */
    struct strbuf source; /* As in "the profile 'default'". */
};

/* `credentials` must be zeroed, and is again after a failure. */
bool credentials_find(const struct profiles *profiles, struct http *http,
                      struct credentials *credentials, struct error *error);

void credentials_clear(struct credentials *credentials);

/* Replaces each of the keys in a server's words with stars. */
void credentials_hide(const struct credentials *credentials, char *text);

#endif
