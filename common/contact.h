/* contact.h: what a coordinator or a node leaves in its folder, for commands to find the job by. */
#ifndef PACE_CONTACT_H
#define PACE_CONTACT_H

#include "common/address.h"
#include "common/folder.h"

struct contact {
    struct address coord;
    uint64_t job_id;
    struct path key_file; /* Empty for none. */
};

/* `key_file` may be NULL. */
bool contact_leave(const char *folder, const struct address *coord, uint64_t job_id,
                   const char *key_file, struct error *error);

bool contact_read(const char *folder, struct contact *contact, struct error *error);

#endif
