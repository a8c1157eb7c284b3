#include "common/proto/nccl.h"

static const char *const nccl_event_kind_names[] = {"named",    "joining", "joined",   "computed",
                                                    "uploaded", "reduced", "failed",   "fatal",
                                                    "aborting", "aborted", "unpinned", NULL};

#define SELF struct nccl_init
SCHEMA(nccl_init, PLAIN(nccl_comm), PLAIN(rank), PLAIN(size), BYTES(id));
#undef SELF
#define SELF struct nccl_part
SCHEMA(nccl_part, STRUCT(slots, range), PLAIN(rank));
#undef SELF
#define SELF struct reduce
SCHEMA(reduce, PLAIN(nccl_comm), LIST(parts, nccl_part), PLAIN(as_bf16));
#undef SELF
#define SELF struct copy_to_host
SCHEMA(copy_to_host, PLAIN(chunk_size), PLAIN(first), PLAIN(stride));
#undef SELF
#define SELF struct host_chunk
SCHEMA(host_chunk, STRUCT(state, state_version), PLAIN(plan), STRUCT(slots, range), PLAIN(index));
#undef SELF
#define SELF struct nccl_order
SCHEMA(nccl_order, PLAIN(nccl_comm));
#undef SELF
#define SELF struct nccl_event
SCHEMA(nccl_event, PLAIN(nccl_comm), ENUM(kind, nccl_event_kind_names), PLAIN(problem), BYTES(id));
#undef SELF
