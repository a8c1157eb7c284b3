/* contact.h: the file in a coordinator's or a node's folder from which commands learn the job's
 * address, id and key. */
#ifndef PACE_COMMON_NET_CONTACT_H
#define PACE_COMMON_NET_CONTACT_H

#include "common/net/address.h"
#include "common/os/folder.h"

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
