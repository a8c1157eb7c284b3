#include "tests/sim/timeline.h"
const struct scenario place_scenarios[] = {{0}};
