#include "common/proto/lineage.h"
#include "tests/unit/suites.h"

enum { PLANS = 40 };

START_TEST(a_state_stands_while_every_later_base_reaches_it)
{
    struct chance chance = {(uint64_t)_i};
    struct state_version starts[LINEAGE_MAX];
    struct lineage lineage = {starts, 0};
    uint64_t bases[PLANS + 1] = {0, 0}; /* NEVER for a number that got none. */
    lineage_branch(&lineage, (struct state_version){0, 1}, 1);
    for (uint32_t last = 2; last <= PLANS; last++) {
        bases[last] = chance_percent(&chance, 20) ? NEVER : chance_in(&chance, last / 2, 2 * last);
        if (bases[last] != NEVER)
            lineage_branch(&lineage, lineage_at(&lineage, bases[last]), last);
        for (uint32_t plan = 1; plan <= last; plan++) {
            for (uint64_t step = 1; step < 2 * PLANS + 5; step++) {
                bool is_valid = bases[plan] != NEVER && step > bases[plan];
                for (uint32_t later = plan + 1; later <= last; later++)
                    is_valid = is_valid && bases[later] >= step;
                if (lineage_contains(&lineage, (struct state_version){step, plan}) != is_valid)
                    ck_abort_msg("(%" PRIu64 ", %u) after plan %u", step, plan, last);
            }
        }
    }
}
END_TEST

START_TEST(what_is_forgotten_does_not_stand_until_it_is_the_base)
{
    struct state_version starts[LINEAGE_MAX];
    struct lineage lineage = {starts, 0};
    lineage_branch(&lineage, (struct state_version){0, 1}, 1);
    for (uint32_t plan = 2; plan <= 200; plan++)
        lineage_branch(&lineage, (struct state_version){10 * (uint64_t)plan, plan - 1}, plan);
    ck_assert_uint_eq(lineage.starts_count, LINEAGE_MAX);
    ck_assert(lineage_contains(&lineage, (struct state_version){1995, 199}));
    ck_assert(!lineage_contains(&lineage, (struct state_version){35, 3}));
    lineage_branch(&lineage, (struct state_version){35, 3}, 201);
    ck_assert(lineage_contains(&lineage, (struct state_version){35, 3}));
    ck_assert(!lineage_contains(&lineage, (struct state_version){1995, 199}));
}
END_TEST

void add_lineage_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_state_stands_while_every_later_base_reaches_it, 0, 20);
    tcase_add_test(tests, what_is_forgotten_does_not_stand_until_it_is_the_base);
}
