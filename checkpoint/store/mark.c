#include "checkpoint/store/mark.h"

#include <string.h>

#include "common/proto/control.h"
#include "common/util/path.h"

bool mark_place(struct disk *disk, const struct shared_dir_mark *mark, bool *sees_others,
                struct error *error)
{
    struct path run = path_format("paceline-mark-%016" PRIx64 "-", mark->token);
    /* A node that has restarted must not take its own earlier mark for another's. */
    struct path name = path_format("%s%" PRIx64, run.text, mark->node >> INCARNATION_START_BITS);
    struct path path = path_format("%s/%s", mark->path, name.text);
    struct strings names = {0};
    if (mark->remove)
        return disk->remove(disk, path.text, error);
    uint64_t size = NEVER;
    bool ok = disk->size(disk, path.text, &size, error) &&
              (size != NEVER || (disk->make_folder(disk, mark->path, error) &&
                                 disk->write(disk, path.text, NULL, 0, error)));
    ok &= disk->list(disk, mark->path, &names, error);
    EACH (other, &names, items)
        *sees_others |=
            strncmp(*other, run.text, strlen(run.text)) == 0 && strcmp(*other, name.text) != 0;
    strings_clear(&names);
    return ok;
}
