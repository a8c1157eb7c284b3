#include "common/crew.h"

static const char *const news_names[] = {"named",    "joining",  "joined",  "reduced",  "failed",
                                         "hopeless", "aborting", "aborted", "unpinned", NULL};

#define SELF struct enlist
SCHEMA(enlist, PLAIN(crew), PLAIN(rank), PLAIN(size), BYTES(id));
#undef SELF
#define SELF struct crew_part
SCHEMA(crew_part, STRUCT(slots, cover), PLAIN(rank));
#undef SELF
#define SELF struct reduce
SCHEMA(reduce, PLAIN(crew), LIST(parts, crew_part));
#undef SELF
#define SELF struct unload
SCHEMA(unload, PLAIN(chunk_size), PLAIN(first), PLAIN(stride));
#undef SELF
#define SELF struct portion
SCHEMA(portion, STRUCT(state, state_name), PLAIN(plan), STRUCT(slots, cover), PLAIN(index));
#undef SELF
#define SELF struct disband
SCHEMA(disband, PLAIN(crew));
#undef SELF
#define SELF struct crew_news
SCHEMA(crew_news, PLAIN(crew), ENUM(kind, news_names), PLAIN(problem), BYTES(id));
#undef SELF
