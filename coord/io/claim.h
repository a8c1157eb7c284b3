/* claim.h: how the coordinator of a job in a place begins its term. */
#ifndef PACE_COORD_IO_CLAIM_H
#define PACE_COORD_IO_CLAIM_H

#include "coord/database/mirror.h"
#include "coord/io/main.h"

struct claim {
    struct database *database; /* The job's, in the coordinator's folder. */
    struct mirror *mirror;
    bool is_of_copy;      /* The last record was another place's, and so are its nodes. */
    bool is_running_fork; /* Its run is under way, and has begun from another job. */
};

/* Returns an exit status, or -1 if the term is this coordinator's. It listens at `bound`. The
 * caller frees what the claim holds either way. */
int claim_term(const struct coord_options *options, const struct address *bound,
               struct claim *claim, struct error *error);

#endif
