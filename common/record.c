#include "common/record.h"

#define SELF struct member
SCHEMA(member, PLAIN(name, "name"), HEX(incarnation, "incarnation"), PLAIN(holder, "holder"));
#undef SELF
#define SELF struct record
SCHEMA(record, PLAIN(revision, "revision"), HEX(epoch, "epoch"), HEX(series, "series"),
       LIST(earlier, id, "earlier"), PLAIN(resumed_from, "resumed_from"),
       PLAIN(spoilt_from, "spoilt_from"), STRUCT(spoilt, state_name, "spoilt"),
       PLAIN(redo_from, "redo_from"), PLAIN(checked_at, "checked_at"),
       PLAIN(rounds_alike, "rounds_alike"), PLAIN(volume, "volume"),
       PLAIN(one_machine, "one_machine"), PLAIN(plan, "plan"), STRUCT(lineage, lineage, "lineage"),
       STRUCT(spec, spec, "spec"), LIST(checkpoints, checkpoint, "checkpoints"),
       LIST(members, member, "members"), PLAIN(threads, "threads"), PLAIN(first_map, "first_map"),
       STRUCT(forgotten_map, map_key, "forgotten_map"), STRUCT(status, status, "status"));
#undef SELF
