#include "common/proto/object.h"

#define SELF struct object_id
SCHEMA(object_id, HEX(node), PLAIN(number));
#undef SELF
#define SELF struct object_request
SCHEMA(object_request, PLAIN(ticket), HEX(series), STRUCT(id, object_id));
#undef SELF
