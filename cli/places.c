#include "cli/places.h"

#include <string.h>

#include "checkpoint/io/any_disk.h"
#include "cli/catalog_client.h"
#include "common/os/log.h"
#include "common/s3/client.h"

/* Any other URL would become a folder on this machine, and pass for a safe place. */
static bool is_valid(const char *place, struct error *error)
{
    if (path_is_in_bucket(place))
        return s3_path_is_valid(path_absolute(place).text, error);
    size_t scheme = place == NULL ? 0 : strcspn(place, "/");
    bool is_url = scheme > 1 && place[scheme - 1] == ':' && place[scheme] == '/';
    return !is_url || FAIL(error,
                           "'%s' is no folder and no S3 bucket; give a folder, or "
                           "s3://BUCKET/PREFIX with the server's address in AWS_ENDPOINT_URL",
                           place);
}

bool places_are_valid(const struct options *options, bool reads_bucket, struct error *error)
{
    if ((path_is_in_bucket(options->dir) && !reads_bucket) || path_is_in_bucket(options->pool))
        return FAIL(error, "this command needs a folder there, not a bucket; a job keeps its "
                           "checkpoints in one with " SHARED_DIR_NAME
                           ", or as the place of `paceline join`");
    return is_valid(options->dir, error) && is_valid(options->pool, error) &&
           is_valid(options->checkpoint_dir, error) && is_valid(options->init_from, error);
}

bool places_try_bucket(const struct options *options, bool has_nodes, struct error *error)
{
    bool is_refusal;
    if (!path_is_in_bucket(options->checkpoint_dir))
        return true;
    bool works = bucket_check(path_absolute(options->checkpoint_dir).text, &is_refusal, error);
    bool ok = works && is_above_saves(options->checkpoint_dir, error);
    buckets_disconnect();
    if (works || has_nodes || is_refusal)
        return ok;
    log_warning("going on, since only the nodes need the bucket, but: %s", error->text);
    return true;
}
