#include "cli/access.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/commands.h"
#include "common/os/log.h"

bool access_make_folder(const char *dir, struct error *error)
{
    struct stat status;
    if (!folder_make_private(dir, error))
        return false;
    if (stat(dir, &status) != 0)
        return true;
    return (status.st_mode & S_IWOTH) == 0 ||
           FAIL(error,
                "every user can change %s, and so steer the job; run `chmod o-w %s`, or choose a "
                "--dir inside it",
                dir, dir);
}

bool access_take_key(const struct options *options, struct path *file, struct key *key,
                     struct error *error)
{
    if (options->key != NULL) {
        *file = path_format("%s", options->key);
    } else {
        *file = path_format("%s/" RUN_KEY, options_dir(options));
        unlink(file->text);
    }
    return (options->key != NULL || key_make(file->text, error)) &&
           key_load(file->text, key, error);
}

bool access_claim_folder(const char *pool, char name[MAX_NODE_NAME + 1], struct error *error)
{
    for (int i = 0; i < MAX_NODES; i++) {
        snprintf(name, MAX_NODE_NAME + 1, "n%d", i);
        struct path dir = path_format("%s/%s", pool, name);
        if (folder_lock(dir.text, NODE_LOCK, error))
            return true;
        if (access(dir.text, W_OK) != 0)
            return false;
    }
    return false;
}

int command_keygen(const struct options *options)
{
    const char *file = options->operands[0];
    struct key key;
    struct error error;
    bool kept = options->if_missing && access(file, F_OK) == 0;
    if (kept ? !key_load(file, &key, &error) : !key_make(file, &error)) {
        log_error("%s", error.text);
        return EXIT_FAILED;
    }
    if (kept)
        log_info("keeping the key in %s", file);
    else
        log_info("wrote %s; copy it to each machine, and pass it as --key", file);
    return 0;
}
