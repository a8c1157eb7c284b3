#include "tests/gpu_double/programs/ranks.h"

#include <fcntl.h>
#include <unistd.h>

void fail_at(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
    _exit(1);
}

int own_rank(void)
{
    return (int)setting("RANK", 0);
}

int rank_count(void)
{
    return (int)setting("RANKS", 1);
}

void share_id(uint8_t id[COMMUNICATOR_ID_SIZE], int number)
{
    char name[32];
    snprintf(name, sizeof name, "id-%d", number);
    int fd = bench_open(name, O_RDWR | O_CREAT);
    EXPECT(fd >= 0);
    if (own_rank() == 0)
        EXPECT(write(fd, id, COMMUNICATOR_ID_SIZE) == COMMUNICATOR_ID_SIZE);
    while (pread(fd, id, COMMUNICATOR_ID_SIZE, 0) != COMMUNICATOR_ID_SIZE)
        rest();
    close(fd);
}

void rest(void)
{
    usleep(1000);
}
