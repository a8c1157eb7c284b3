/* Every key and enum value that is stored, or that users parse. A reader takes a missing key for
 * zero, so a changed key would lose data in silence. Lines may be added to, and never changed. */
#include <stdio.h>

#include "checkpoint/format/format.h"
#include "common/proto/record.h"
#include "tests/unit/suites.h"

extern const struct schema manifest_schema, stored_term_schema;

/* One line for each object, under its path. */
static void list_keys(FILE *out, const char *path, const struct schema *schema)
{
    if (schema->fields[0].key == NULL)
        return;
    fprintf(out, "%s:", path);
    EACH (field, schema, fields) {
        ck_assert_msg(field->key[0] != '\0', "a member of %s has no key", path);
        fprintf(out, " %s", field->key);
        for (size_t i = 0; field->kind == FIELD_ENUM && field->names[i] != NULL; i++)
            fprintf(out, "%c%s", i == 0 ? '=' : '|', field->names[i]);
    }
    fputc('\n', out);
    EACH (field, schema, fields) {
        char below[256];
        snprintf(below, sizeof below, "%s.%s", path, field->key);
        if (field->schema != NULL)
            list_keys(out, below, field->schema);
    }
}

START_TEST(the_keys_are_those_on_record)
{
    char *found = NULL, *line = NULL;
    size_t size = 0, capacity = 0;
    FILE *out = open_memstream(&found, &size);
    list_keys(out, "record", &record_schema);
    list_keys(out, "manifest", &manifest_schema);
    list_keys(out, "event", &event_schema);
    list_keys(out, "shift", &state_change_schema);
    list_keys(out, "series", &time_series_schema);
    list_keys(out, "term", &stored_term_schema);
    ck_assert_int_eq(fclose(out), 0);
    FILE *wanted = fopen(JSON_KEYS_FILE, "r");
    ck_assert_ptr_nonnull(wanted);
    const char *next = found;
    for (ssize_t length; (length = getline(&line, &capacity, wanted)) > 0; next += length)
        ck_assert_msg(strncmp(next, line, (size_t)length) == 0, "%.*s\nis not\n%s",
                      (int)strcspn(next, "\n"), next, line);
    ck_assert_str_eq(next, "");
    fclose(wanted);
    free(line);
    free(found);
}
END_TEST

void add_json_keys_tests(TCase *tests)
{
    tcase_add_test(tests, the_keys_are_those_on_record);
}
