#include "common/net/contact.h"

#include <stdlib.h>
#include <string.h>

/* A line for each field. The path comes last, since it may hold anything. */
#define CONTACT_FILE "contact"

bool contact_leave(const char *folder, const struct address *coord, uint64_t job_id,
                   const char *key_file, struct error *error)
{
    struct path key = key_file == NULL ? (struct path){""} : path_absolute(key_file);
    struct path text =
        path_format("%s\n%016" PRIx64 "\n%s\n", address_format(coord).text, job_id, key.text);
    return file_replace(folder, CONTACT_FILE, text.text, false, error);
}

bool contact_read(const char *folder, struct contact *contact, struct error *error)
{
    char *text = file_tail(path_format("%s/" CONTACT_FILE, folder).text, PATH_MAX, error);
    if (text == NULL)
        return false;
    char *rest = text;
    const char *address = strsep(&rest, "\n");
    const char *job_id = strsep(&rest, "\n");
    bool ok = rest != NULL && rest[0] != '\0' && address_parse(address, &contact->coord, error);
    if (ok) {
        contact->job_id = strtoull(job_id, NULL, 16);
        contact->key_file = path_format("%.*s", (int)strlen(rest) - 1, rest);
    } else {
        error_set(error, "%s/" CONTACT_FILE " is damaged; give --coord in place of --dir", folder);
    }
    free(text);
    return ok;
}
