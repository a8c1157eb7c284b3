/* object.h: the messages about objects, which are values too large for a map.
 *
 * A worker puts an object with its broker, and passes its id on in a map. Other workers get it from
 * there, through their own brokers. An object is never stored on a disk or copied for safety. So it
 * may be gone, and whoever needs it then computes it again. */
#ifndef PACE_COMMON_PROTO_OBJECT_H
#define PACE_COMMON_PROTO_OBJECT_H

#include "common/util/schema.h"

struct object_id {
    uint64_t node;   /* The incarnation of the node that keeps it. 0 for no object. */
    uint64_t number; /* Counts that node's objects. */
};

/* A PUT_OBJECT has the series and the data, and its answer has the id. A GET_OBJECT has the id, and
 * its answer has the data too. An answer without an id says that the request has failed. */
struct object_request {
    uint64_t ticket;
    uint64_t series; /* Objects of one series are dropped together. */
    struct object_id id;
};

extern const struct schema object_request_schema;

#endif
