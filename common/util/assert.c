#include "common/util/assert.h"

#include <stdio.h>
#include <stdlib.h>

void assertion_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "paceline: %s:%d: `%s` does not hold; this is a fault in Paceline\n", file,
            line, condition);
    abort();
}
