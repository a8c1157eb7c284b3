#include "worker/io/arguments.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/util/codec.h"
#include "common/util/text.h"

/* What a clipped word keeps of itself. The rest of the room is for its hash, and a count. */
enum { KEPT_BYTES = MAX_ARGUMENT_BYTES - 40 };

enum { SHORTEST_TOKEN = 20, SHORTEST_RANDOM = 16, FEWEST_CHANGES = 5 };

struct word {
    char text[MAX_ARGUMENT_BYTES];
};

struct parser {
    const char *at, *end;
    struct description *description;
    struct arena *arena;
    uint32_t first; /* The first of the description's settings that is an argument. */
    bool ok;
};

/* The word that is next, or "" at the end. */
static const char *peek(const struct parser *parser)
{
    return parser->at < parser->end ? parser->at : "";
}

static const char *take(struct parser *parser)
{
    const char *word = peek(parser);
    if (parser->at < parser->end)
        parser->at += strlen(word) + 1;
    return word;
}

static struct word clip(const char *text, size_t length)
{
    struct word word;
    int kept =
        snprintf(word.text, sizeof word.text, "%.*s", (int)min_u64(length, KEPT_BYTES), text);
    if (length > KEPT_BYTES || !text_is_utf8(word.text))
        snprintf(word.text + kept, sizeof word.text - (size_t)kept, "...%016" PRIx64,
                 (uint64_t)XXH3_64bits(text, length));
    text_repair_utf8(word.text);
    return word;
}

static bool ends_with_word(const char *name, const char *word)
{
    size_t length = strlen(name);
    size_t size = strlen(word);
    return length >= size && strcasecmp(name + length - size, word) == 0;
}

/* A token or a key may also be one of a vocabulary or a dataset, but that is short. */
static bool is_secret(const char *name, const char *value)
{
    static const char *const always[] = {"password",   "passwd",     "passphrase", "secret",
                                         "pwd",        "-pw",        "_pw",        "auth",
                                         "credential", "credentials"};
    for (size_t i = 0; i < COUNT_OF(always); i++)
        if (ends_with_word(name, always[i]))
            return true;
    return strlen(value) >= SHORTEST_TOKEN &&
           (ends_with_word(name, "token") || ends_with_word(name, "key"));
}

/* The length of a URL's credentials or query that begins here, or 0. */
static size_t secret_in_url(const char *value, const char *at)
{
    static const char ends[] = "\"', ";
    const char *scheme = strstr(value, "://");
    if (scheme == NULL || at < scheme + strlen("://"))
        return 0;
    size_t rest = strcspn(at, ends);
    if (strncmp(at - strlen("://"), "://", strlen("://")) == 0) {
        const char *last = memrchr(at, '@', min_u64(rest, strcspn(at, "/")));
        return last == NULL ? 0 : (size_t)(last + 1 - at);
    }
    return *at == '?' && memchr(at, '=', rest) != NULL ? rest : 0;
}

/* The length of what follows a secret's name inside a value, as in "host=a password=b", or 0. */
static size_t secret_in_text(const char *value, const char *at)
{
    const char *end = at;
    while (end > value && strchr("=: \"'", end[-1]) != NULL)
        end--;
    if (strchr("=: \"'", *at) != NULL || strcspn(end, "=:") >= (size_t)(at - end))
        return 0;
    size_t before = min_u64((size_t)(end - value), SHORTEST_TOKEN);
    size_t length = strcspn(at, "\"',;& ");
    return is_secret(clip(end - before, before).text, clip(at, length).text) ? length : 0;
}

/* The length of a run of letters and digits that looks like a generated key, or 0. */
static size_t random_run(const char *at)
{
    size_t length = 0;
    size_t changes = 0;
    for (; isalnum((unsigned char)at[length]); length++) {
        unsigned char last = (unsigned char)at[length - (length > 0)];
        unsigned char next = (unsigned char)at[length];
        changes += !isdigit(last) != !isdigit(next) || (islower(last) && isupper(next));
    }
    return length >= SHORTEST_RANDOM && changes >= FEWEST_CHANGES ? length : 0;
}

/* Descriptions are stored with the checkpoints, which people share. */
static struct word without_secrets(struct parser *parser, const char *name, const char *value)
{
    if (is_secret(name, value))
        return (struct word){"(secret)"};
    char *kept = strdup(value);
    size_t length = 0;
    parser->ok &= kept != NULL;
    for (const char *at = value; kept != NULL && *at != '\0';) {
        bool may_begin = *at == '?' || (at > value && at[-1] == '/');
        size_t secret = may_begin ? secret_in_url(value, at) : 0;
        if (secret == 0)
            secret = secret_in_text(value, at);
        /* It may as well be a revision, which must still be compared. */
        if (secret == 0 && (at == value || !isalnum((unsigned char)at[-1])) &&
            (secret = random_run(at)) > 0)
            length += (size_t)snprintf(kept + length, secret, "(hash %08" PRIx32 ")",
                                       (uint32_t)XXH3_64bits(at, secret));
        if (secret == 0)
            kept[length++] = *at;
        at += max_u64(secret, 1);
    }
    struct word word = clip(kept == NULL ? "" : kept, length);
    free(kept);
    return word;
}

/* A name that comes again is counted, as in "--layers (2)". */
static void add(struct parser *parser, struct word name, const char *value)
{
    struct description *description = parser->description;
    size_t length = strlen(name.text);
    uint32_t count = 1;
    for (uint32_t i = parser->first; i < description->settings_count; i++) {
        const char *other = description->settings[i].name;
        count += strncmp(other, name.text, length) == 0 &&
                 (other[length] == '\0' || strncmp(other + length, " (", 2) == 0);
    }
    struct word clipped = without_secrets(parser, name.text, value);
    if (count > 1)
        snprintf(name.text + length, sizeof name.text - length, " (%u)", count);
    parser->ok &= description_add(
        description, (struct setting){TOPIC_ARGUMENT, name.text, clipped.text}, parser->arena);
}

static const char *file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash == NULL ? path : slash + 1;
}

static bool is_flag(const char *word)
{
    return word[0] == '-' && word[1] != '\0' && word[1] != '.' && !isdigit((unsigned char)word[1]);
}

/* The length of the name in `--name=value` or `name=value`, or 0. */
static size_t assigned_name(const char *word)
{
    size_t length = strcspn(word, "=/ ");
    return word[length] == '=' ? length : 0;
}

static void take_python_words(struct parser *parser)
{
    const struct word script = {"the script"};
    while (is_flag(peek(parser))) {
        const char *flag = take(parser);
        /* Single letters may be joined, as in -um. */
        const char *letter = flag[1] == '-' ? NULL : strpbrk(flag, "cmWX");
        if (letter == NULL)
            continue;
        const char *value = letter[1] == '\0' ? take(parser) : letter + 1;
        if (*letter == 'm')
            add(parser, script, value);
        if (*letter == 'm' || *letter == 'c')
            return;
    }
    add(parser, script, file_name(take(parser)));
}

static bool has_value(const struct parser *parser)
{
    return parser->at < parser->end && !is_flag(parser->at) && assigned_name(parser->at) == 0;
}

/* A module may run a further script. */
static const char *without_script_path(const char *word)
{
    size_t length = strlen(word);
    return length > 3 && strcmp(word + length - 3, ".py") == 0 ? file_name(word) : word;
}

bool arguments_describe(const char *line, size_t size, struct description *description,
                        struct arena *arena)
{
    struct parser parser = {line, line + size, description, arena, description->settings_count,
                            true};
    const char *executable = file_name(take(&parser));
    if (strncmp(executable, "python", strlen("python")) == 0)
        take_python_words(&parser);
    struct word flag = {""};
    uint32_t positionals = 0;
    while (parser.at < parser.end &&
           description->settings_count - parser.first + 1 < MAX_ARGUMENTS) {
        const char *word = take(&parser);
        size_t assigned = assigned_name(word);
        struct word name;
        if (assigned > 0) {
            add(&parser, clip(word, assigned), word + assigned + 1);
            flag = is_flag(word) ? clip(word, assigned) : flag;
        } else if (is_flag(word)) {
            flag = clip(word, strcspn(word, " "));
            add(&parser, flag,
                strchr(word, ' ') != NULL ? word
                : has_value(&parser)      ? take(&parser)
                                          : "");
        } else if (flag.text[0] != '\0') {
            add(&parser, flag, word);
        } else {
            snprintf(name.text, sizeof name.text, "argument %u", ++positionals);
            add(&parser, name,
                positionals == 1 && parser.first < description->settings_count
                    ? without_script_path(word)
                    : word);
        }
    }
    if (parser.at < parser.end) {
        struct word digest;
        snprintf(digest.text, sizeof digest.text, "%016" PRIx64,
                 (uint64_t)XXH3_64bits(parser.at, (size_t)(parser.end - parser.at)));
        add(&parser, (struct word){"the hash of the last arguments"}, digest.text);
    }
    return parser.ok;
}

bool arguments_describe_own(struct description *description, struct arena *arena)
{
    struct bytes line = {0};
    char piece[4096];
    bool ok = true;
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return true;
    for (ssize_t got;
         ok && (got = read(fd, piece, sizeof piece)) != 0 && (got > 0 || errno == EINTR);)
        ok = got < 0 || bytes_append(&line, piece, (size_t)got);
    close(fd);
    /* A program that has set its title may have left the last word open. */
    ok = ok && bytes_append(&line, "", 1) &&
         arguments_describe((const char *)line.data, line.size - 1, description, arena);
    free(line.data);
    return ok;
}
