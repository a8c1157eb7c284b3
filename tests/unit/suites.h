/* suites.h: each file of this folder adds its tests to one case. */
#ifndef TEST_SUITES_H
#define TEST_SUITES_H

#include <check.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/chance.h"

// clang-format off
#define SUITES(X) \
    X(kernels) X(reduce) X(allreduce) X(groups) X(group_api) X(broker) X(nccl) X(coord) X(codec) \
    X(lineage) X(sampler) X(channel) X(manifest) X(store) X(pages) X(place) X(api) X(optimizers) \
    X(metrics) X(database) X(state) X(fingerprint) X(json_keys) X(description)
// clang-format on

#define DECLARE_SUITE(name) void add_##name##_tests(TCase *tests);
SUITES(DECLARE_SUITE)

#define assert_contains(text, part)                                                                \
    ck_assert_msg(strstr(text, part) != NULL, "\"%s\" does not have \"%s\"", text, part)

#endif
