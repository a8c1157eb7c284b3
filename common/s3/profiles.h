/* profiles.h: the settings of the AWS tools, from the environment and from their two files. */
#ifndef PACE_COMMON_S3_PROFILES_H
#define PACE_COMMON_S3_PROFILES_H

#include <jansson.h>

#include "common/s3/http.h"
#include "common/util/path.h"

struct profiles {
    json_t *sections; /* Named as in the config file. A nested key is "outer.inner". */
    const char *chosen;
};

/* A file that does not exist is empty. Call profiles_clear() on failure too. */
bool profiles_load(struct profiles *profiles, struct error *error);
void profiles_clear(struct profiles *profiles);

bool profiles_have(const struct profiles *profiles, const char *profile);

/* These return NULL for a value that is absent or empty. */
const char *profiles_get(const struct profiles *profiles, const char *profile, const char *key);
const char *aws_variable(const char *name);

/* The variable, or else the chosen profile's key. */
const char *profiles_setting(const struct profiles *profiles, const char *variable,
                             const char *key);

const char *profiles_region(const struct profiles *profiles);

/* With a leading "~/" as the home folder. */
struct path profiles_path(const char *text);

/* `service` is "s3" or "sts". `is_custom` says that the endpoint is not AWS's own. */
bool profiles_endpoint(const struct profiles *profiles, const char *service, const char *region,
                       struct url_parts *endpoint, bool *is_custom, struct error *error);

#define DEFAULT_REGION "us-east-1"

#endif
