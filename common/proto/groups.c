#include "common/proto/groups.h"

static const char *const packet_kind_names[] = {"ack",       "open",  "calls",  "left", "failed",
                                                "data",      "offer", "accept", "sent", "stuck",
                                                "stuck too", "rpc",   NULL};

#define SELF struct open
SCHEMA(open, PLAIN(handle), PLAIN(world_size), LIST(ranks, u64));
#undef SELF
#define SELF struct close
SCHEMA(close, PLAIN(handle), PLAIN(reason));
#undef SELF
#define SELF struct submit
SCHEMA(submit, PLAIN(handle), PLAIN(task), STRUCT(call, call));
#undef SELF
#define SELF struct done
SCHEMA(done, PLAIN(task), PLAIN(error), PLAIN(source), PLAIN(ranks));
#undef SELF
#define SELF struct stuck
SCHEMA(stuck, PLAIN(task));
#undef SELF
#define SELF struct member_call
SCHEMA(member_call, PLAIN(member), STRUCT(call, call));
#undef SELF
#define SELF struct packet_address
SCHEMA(packet_address, PLAIN(of_group), HEX(world));
#undef SELF
#define SELF struct packet
SCHEMA(packet, STRUCT(address, packet_address), PLAIN(number), PLAIN(acked),
       ENUM(kind, packet_kind_names), HEX(group), PLAIN(sequence), PLAIN(from), PLAIN(to),
       PLAIN(offset), PLAIN(low_watermark), LIST(ranks, u64), LIST(calls, member_call), PLAIN(text),
       LIST(rpcs, rpc));
#undef SELF
