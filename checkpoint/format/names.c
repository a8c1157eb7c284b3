/* The names of checkpoints' folders and files. Only what has exactly such a name is ever removed.
 */
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/format/format.h"

struct file_name save_folder_name(struct save_id id)
{
    struct file_name name;
    snprintf(name.text, sizeof name.text, "step-%09" PRIu64 "-plan-%u-job-%016" PRIx64,
             id.state.step, id.plan, id.run_id);
    return name;
}

struct file_name frozen_file_name(uint64_t run_id, uint64_t frozen)
{
    struct file_name name;
    snprintf(name.text, sizeof name.text, "frozen-%016" PRIx64 "-job-%08" PRIx64 ".safetensors",
             frozen, run_id >> RUN_ID_BITS);
    return name;
}

struct file_name share_file_name(struct share_id id, uint64_t frozen)
{
    struct file_name name;
    if (frozen != 0)
        snprintf(name.text, sizeof name.text, "../%.80s",
                 frozen_file_name(id.save.run_id, frozen).text);
    else
        snprintf(name.text, sizeof name.text, "share-%05u-of-%05u.safetensors", id.share,
                 id.shares);
    return name;
}

struct path checkpoints_path(const char *save_folder)
{
    return path_format("%s", dirname(path_format("%s", save_folder).text));
}

struct path save_path(const char *storage_folder, struct save_id id)
{
    return path_format("%s/" CHECKPOINTS_FOLDER "/%s", storage_folder, save_folder_name(id).text);
}

struct path share_path(const char *save_folder, struct share_id id, uint64_t frozen)
{
    if (frozen != 0)
        return path_format("%s/%s", checkpoints_path(save_folder).text,
                           frozen_file_name(id.save.run_id, frozen).text);
    return path_format("%s/%s", save_folder, share_file_name(id, 0).text);
}

/* Reads the number after `label`, and moves past it. Gives 0 if the label is not there. */
static uint64_t number_after(const char **at, const char *label, int base)
{
    char *end;
    if (strncmp(*at, label, strlen(label)) != 0)
        return 0;
    uint64_t number = strtoull(*at + strlen(label), &end, base);
    *at = end;
    return number;
}

bool save_folder_parse(const char *name, struct save_id *id)
{
    const char *at = name;
    *id = (struct save_id){.state.step = number_after(&at, "step-", 10)};
    id->plan = (uint32_t)number_after(&at, "-plan-", 10);
    id->run_id = number_after(&at, "-job-", 16);
    return strcmp(name, save_folder_name(*id).text) == 0;
}

bool share_file_parse(const char *name, struct share_id *id)
{
    const char *at = name;
    id->share = (uint32_t)number_after(&at, "share-", 10);
    id->shares = (uint32_t)number_after(&at, "-of-", 10);
    return share_id_is_valid(*id) && strcmp(name, share_file_name(*id, 0).text) == 0;
}

uint64_t frozen_file_parse(const char *name, uint64_t run_id)
{
    struct path lasting = path_format("%.*s", (int)lasting_name_length(name), name);
    const char *at = lasting.text;
    uint64_t frozen = number_after(&at, "frozen-", 16);
    return strcmp(lasting.text, frozen_file_name(run_id, frozen).text) == 0 ? frozen : 0;
}
