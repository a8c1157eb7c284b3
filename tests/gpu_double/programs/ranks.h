/* ranks.h: for programs of which a test starts TEST_RANKS copies, each with its own TEST_RANK. */
#ifndef DOUBLE_RANKS_H
#define DOUBLE_RANKS_H

#include "gpu/device.h"
#include "tests/gpu_double/bench.h"

#define EXPECT(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
_Noreturn void fail_at(const char *file, int line, const char *condition);

int own_rank(void);
int rank_count(void);

/* Rank 0's id for its communicator of that number goes to the others. */
void share_id(uint8_t id[COMMUNICATOR_ID_SIZE], int number);

/* Between two polls. */
void rest(void);

#endif
