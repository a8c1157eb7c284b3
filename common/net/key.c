#include "common/net/key.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

#include "common/os/folder.h"

/* The file is this, and then the secret in hexadecimal. */
#define HEADING "paceline-key-1 "

enum { DIGITS_AT = sizeof HEADING - 1, DIGITS = 2 * KEY_SIZE, Z85_SIZE = KEY_SIZE / 4 * 5 + 1 };

bool key_make(const char *path, struct error *error)
{
    uint8_t secret[KEY_SIZE];
    char text[DIGITS_AT + DIGITS + 1] = HEADING;
    if (getentropy(secret, sizeof secret) != 0)
        return FAIL(error, "the system gives no random bytes: %s", strerror(errno));
    for (size_t i = 0; i < KEY_SIZE; i++)
        snprintf(text + DIGITS_AT + 2 * i, 3, "%02x", secret[i]);
    text[sizeof text - 1] = '\n';
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 && errno == EEXIST)
        return FAIL(error, "%s exists, and a job may need it; choose another file, or remove it",
                    path);
    bool ok =
        fd >= 0 && fchmod(fd, 0600) == 0 && write_all(fd, text, sizeof text) && fsync(fd) == 0;
    if (!ok)
        error_set(error, "cannot write the key %s: %s; check its folder", path, strerror(errno));
    if (fd >= 0)
        close(fd);
    if (fd >= 0 && !ok)
        unlink(path);
    struct path folder = path_format("%s", path);
    return ok && folder_sync(dirname(folder.text), error);
}

static bool parse(const char *text, struct key *key)
{
    char secret[Z85_SIZE];
    char public[Z85_SIZE];
    if (strncmp(text, HEADING, DIGITS_AT) != 0)
        return false;
    const char *digits = text + DIGITS_AT;
    if (strspn(digits, "0123456789abcdef") != DIGITS)
        return false;
    for (const char *rest = digits + DIGITS; *rest != '\0'; rest++)
        if (!isspace((unsigned char)*rest))
            return false;
    for (size_t i = 0; i < KEY_SIZE; i++)
        key->secret[i] = (uint8_t)strtoul((char[]){digits[2 * i], digits[2 * i + 1], 0}, NULL, 16);
    zmq_z85_encode(secret, key->secret, KEY_SIZE);
    return zmq_curve_public(public, secret) == 0 && zmq_z85_decode(key->public, public) != NULL;
}

/* Kubernetes gives a secret to root, and lets the pod's group read it. */
static bool is_private(const struct stat *status)
{
    return (status->st_mode & (status->st_uid == geteuid() ? 0077 : 0027)) == 0;
}

bool key_is_spelled_out(const char *word)
{
    /* A shell may have split the file's text at its space. */
    bool heading =
        strcspn(word, " ") == DIGITS_AT - 1 && strncmp(word, HEADING, DIGITS_AT - 1) == 0;
    bool digits = strspn(word, "0123456789abcdef") == DIGITS && strchr(word, '/') == NULL;
    return (heading || digits) && access(word, F_OK) != 0;
}

bool key_load(const char *path, struct key *key, struct error *error)
{
    char text[2 * (DIGITS_AT + DIGITS)] = {0};
    struct stat status;
    *key = (struct key){0};
    if (path == NULL)
        return true;
    if (!zmq_has("curve"))
        return FAIL(error, "this libzmq has no CURVE, which keys need; install one that has");
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool ok = (fd >= 0 && fstat(fd, &status) == 0 && read(fd, text, sizeof text - 1) >= 0) ||
              FAIL(error,
                   "cannot read the key %s: %s; copy the job's there, or make one with "
                   "`paceline keygen`",
                   path, strerror(errno));
    if (fd >= 0)
        close(fd);
    if (!ok)
        return false;
    if (!parse(text, key))
        return FAIL(error, "%s is not a key; give a file that `paceline keygen` made", path);
    key->present = is_private(&status);
    return key->present ||
           FAIL(error, "other users can read or change the key %s; run: chmod 600 %s", path, path);
}
