#include "common/record.h"

#define SELF struct member
SCHEMA(member, PLAIN(name), HEX(incarnation), PLAIN(holder));
#undef SELF
#define SELF struct record
SCHEMA(record, PLAIN(revision), HEX(epoch), HEX(series), LIST(earlier, id), PLAIN(resumed_from),
       PLAIN(spoilt_from), STRUCT(spoilt, state_name), PLAIN(redo_from), PLAIN(checked_at),
       PLAIN(rounds_alike), PLAIN(volume), PLAIN(one_machine), PLAIN(plan),
       STRUCT(lineage, lineage), STRUCT(spec, spec), LIST(checkpoints, checkpoint),
       LIST(members, member), PLAIN(threads), PLAIN(first_map), STRUCT(forgotten_map, map_key),
       STRUCT(status, status));
#undef SELF
