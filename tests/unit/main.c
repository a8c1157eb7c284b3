#include <stdio.h>

#include "tests/unit/suites.h"

static void add_suite(SRunner *runner, const char *name, void (*add_tests)(TCase *))
{
    Suite *suite = suite_create(name);
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, 120);
    add_tests(tests);
    suite_add_tcase(suite, tests);
    srunner_add_suite(runner, suite);
}

#define ADD_SUITE(name) add_suite(runner, #name, add_##name##_tests);
#define NAME_LINE(name) #name "\n"

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--list") == 0)
        return fputs(SUITES(NAME_LINE), stdout) < 0;
    SRunner *runner = srunner_create(NULL);
    SUITES(ADD_SUITE)
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed > 0;
}
