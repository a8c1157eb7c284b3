#include "common/proto/record.h"

#define SELF struct member
SCHEMA(member, PLAIN(name, "name"), HEX(incarnation, "incarnation"), PLAIN(had_slots, "holder"));
#undef SELF
#define SELF struct decided_end
SCHEMA(decided_end, ENUM(outcome, job_state_names, "outcome"), PLAIN(with_state, "with_state"),
       PLAIN(reason, "reason"));
#undef SELF
#define SELF struct record
SCHEMA(record, PLAIN(revision, "revision"), HEX(job_id, "epoch"), HEX(run_id, "series"),
       LIST(previous_runs, id, "earlier"), PLAIN(resumed_from, "resumed_from"),
       PLAIN(corrupt_from, "spoilt_from"), STRUCT(corrupt, state_version, "spoilt"),
       PLAIN(redo_from, "redo_from"), PLAIN(checked_at, "checked_at"),
       PLAIN(rounds_alike, "rounds_alike"), PLAIN(shared_dir, "volume"),
       PLAIN(one_machine, "one_machine"), PLAIN(plan, "plan"), STRUCT(lineage, lineage, "lineage"),
       STRUCT(spec, spec, "spec"), LIST(checkpoints, checkpoint, "checkpoints"),
       LIST(members, member, "members"), PLAIN(threads, "threads"), PLAIN(first_map, "first_map"),
       STRUCT(last_evicted_map, map_key, "forgotten_map"), STRUCT(status, status, "status"),
       STRUCT(description, description, "description"), STRUCT(origin, origin, "origin"),
       STRUCT(early_end, early_end, "early_end"), STRUCT(passes, passes, "passes"),
       STRUCT(ending, decided_end, "ending"));
#undef SELF
