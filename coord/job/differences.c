#include "coord/job/differences.h"

#include <ctype.h>
#include <libgen.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"

enum { SHOWN_BYTES = 120, SHOWN_BEFORE = 40 };

void report_add(struct report *report, const char *format, ...)
{
    size_t length = strlen(report->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(report->text + length, sizeof report->text - length, format, arguments);
    va_end(arguments);
    text_repair_utf8(report->text);
}

static const struct setting *either(struct difference difference)
{
    return difference.now != NULL ? difference.now : difference.was;
}

/* Walks through two descriptions by name. */
struct walk {
    const struct description *was, *now;
    uint32_t was_at, now_at;
};

static bool next_pair(struct walk *walk, struct difference *pair)
{
    pair->was =
        walk->was_at < walk->was->settings_count ? &walk->was->settings[walk->was_at] : NULL;
    pair->now =
        walk->now_at < walk->now->settings_count ? &walk->now->settings[walk->now_at] : NULL;
    int order = pair->was != NULL && pair->now != NULL ? settings_compare(pair->was, pair->now) : 0;
    if (order < 0)
        pair->now = NULL;
    if (order > 0)
        pair->was = NULL;
    walk->was_at += pair->was != NULL;
    walk->now_at += pair->now != NULL;
    return pair->was != NULL || pair->now != NULL;
}

static bool digests_agree(const char *a, const char *b)
{
    for (; *a != '\0' && *b != '\0'; a++, b++)
        if (*a != *b && *a != '?' && *b != '?')
            return false;
    return *a == *b;
}

static bool varies(const struct setting *setting)
{
    return setting != NULL && setting->topic == TOPIC_ARGUMENT && setting->varies;
}

static bool differs(struct difference pair)
{
    if (varies(pair.was) || varies(pair.now))
        return false;
    if (pair.was == NULL || pair.now == NULL)
        return true;
    return pair.now->topic == TOPIC_DATA ? !digests_agree(pair.was->value, pair.now->value)
                                         : strcmp(pair.was->value, pair.now->value) != 0;
}

struct differences differences_find(const struct description *was, const struct description *now)
{
    static const enum topic order[] = {TOPIC_ARGUMENT, TOPIC_DATA, TOPIC_SCHEDULE, TOPIC_SETTING};
    struct differences differences = {0};
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        struct walk walk = {was, now};
        for (struct difference pair; next_pair(&walk, &pair);)
            if (either(pair)->topic == order[i] && differs(pair))
                *APPEND(&differences, items) = pair;
    }
    return differences;
}

static void drop(struct differences *differences, struct difference *dropped)
{
    size_t after = --differences->items_count - (size_t)(dropped - differences->items);
    memmove(dropped, dropped + 1, after * sizeof *dropped);
}

static void drop_topic(struct differences *differences, enum topic topic)
{
    uint32_t kept = 0;
    EACH (difference, differences, items)
        if (either(*difference)->topic != topic)
            differences->items[kept++] = *difference;
    differences->items_count = kept;
}

/* NaN unless it is an argument whose value is a number. */
static double number_of(const struct setting *setting)
{
    char *end;
    if (setting == NULL || setting->topic != TOPIC_ARGUMENT)
        return NAN;
    double number = strtod(setting->value, &end);
    return end == setting->value || *end != '\0' ? NAN : number;
}

/* Whether the name, after any dashes or dotted prefix, is a usual one for a job's length. */
static bool names_length(const char *name)
{
    static const char *const names[] = {
        "epochs",    "steps",    "max_epochs",       "max_steps",   "num_epochs",
        "num_steps", "n_epochs", "num_train_epochs", "total_steps", "max_iters"};
    struct strbuf plain;
    const char *dot = strrchr(name, '.');
    strbuf_set(&plain, "%s", dot != NULL ? dot + 1 : name + strspn(name, "-+"));
    for (char *dash; (dash = strchr(plain.text, '-')) != NULL;)
        *dash = '_';
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(plain.text, names[i]) == 0)
            return true;
    return false;
}

/* The signs that an argument is the one that sets the length, from the weakest to the strongest. */
enum evidence {
    NO_EVIDENCE,
    IN_PROPORTION,
    HINTED_BY_NAME,
    EQUALS_LENGTH,
    HINTED_AND_EQUAL,
    NAMED
};

static enum evidence weigh(struct difference difference, const struct spec *was,
                           const struct spec *now)
{
    const char *name = either(difference)->name;
    const struct spec *spec = difference.now != NULL ? now : was;
    double value = number_of(either(difference));
    double steps = (double)spec->total_steps;
    if (isnan(value))
        return NO_EVIDENCE;
    if (names_length(name))
        return NAMED;
    bool hinted = strstr(name, "epoch") != NULL || strstr(name, "step") != NULL ||
                  strstr(name, "iter") != NULL;
    if (value == steps || (spec->epochs != 0 && value == (double)spec->epochs) ||
        value * (double)spec_steps_per_epoch(spec) == steps)
        return hinted ? HINTED_AND_EQUAL : EQUALS_LENGTH;
    if (hinted)
        return HINTED_BY_NAME;
    /* As with a number of tokens. The steps that follow from it may have been rounded. */
    double ratio = number_of(difference.now) / number_of(difference.was);
    bool in_proportion = fabs(ratio * (double)was->total_steps - steps) <= 1 + ratio;
    return value >= 1 && value == floor(value) && in_proportion ? IN_PROPORTION : NO_EVIDENCE;
}

/* Only one argument is taken for the length, so that a second one with the same value is not. */
static void drop_length(struct differences *differences, const struct spec *was,
                        const struct spec *now)
{
    struct difference *best = NULL;
    enum evidence strongest = NO_EVIDENCE;
    for (uint32_t i = differences->items_count; i > 0; i--) {
        struct difference *difference = &differences->items[i - 1];
        enum evidence evidence = weigh(*difference, was, now);
        if (evidence > strongest) {
            strongest = evidence;
            best = difference;
        }
        if (evidence == NAMED)
            drop(differences, difference);
    }
    if (best != NULL && strongest != NAMED)
        drop(differences, best);
}

static void drop_micro_batch(struct differences *differences, const struct spec *was,
                             const struct spec *now)
{
    EACH (difference, differences, items) {
        if ((difference->was == NULL || number_of(difference->was) == was->micro_batch) &&
            (difference->now == NULL || number_of(difference->now) == now->micro_batch)) {
            drop(differences, difference);
            return;
        }
    }
}

void differences_drop_allowed(struct differences *differences, const struct spec *was,
                              const struct spec *now)
{
    if (spec_is_longer(was, now) || spec_is_longer(now, was)) {
        drop_topic(differences, TOPIC_SCHEDULE);
        drop_length(differences, was, now);
    }
    if (was->micro_batch != now->micro_batch || was->merges != now->merges)
        drop_micro_batch(differences, was, now);
}

/* Whether one of the words is in the name, between characters that are not letters. */
static bool has_word(const char *name, const char *const *words)
{
    for (; *words != NULL; words++)
        for (const char *at = name; (at = strcasestr(at, *words)) != NULL; at++) {
            const char *end = at + strlen(*words);
            end += *end == 's';
            if ((at == name || !isalpha((unsigned char)at[-1])) && !isalpha((unsigned char)*end))
                return true;
        }
    return false;
}

/* The last component of a path, or "" for any other value. */
static struct strbuf file_name(const struct setting *setting)
{
    struct strbuf path = {""};
    struct strbuf name = {""};
    if (setting != NULL && strchr(setting->value, '/') != NULL) {
        strbuf_set(&path, "%s", setting->value);
        strbuf_set(&name, "%s", basename(path.text));
    }
    return name;
}

static bool is_local(struct difference difference)
{
    static const char *const of_node[] = {
        "addr", "address", "cache",  "cpu",    "cuda",    "data",   "datadir", "device",
        "dir",  "file",    "folder", "gpu",    "host",    "log",    "logdir",  "name",
        "node", "out",     "outdir", "output", "path",    "port",   "quiet",   "rank",
        "root", "seed",    "shard",  "thread", "verbose", "worker", "url",     NULL};
    /* As in --config-file, --model-name and --lora-rank. */
    static const char *const of_model[] = {"cfg",  "config", "conf",    "dim",  "feature", "lora",
                                           "loss", "model",  "teacher", "size", NULL};
    const char *name = either(difference)->name;
    struct strbuf was = file_name(difference.was);
    struct strbuf now = file_name(difference.now);
    bool are_paths = was.text[0] != '\0' && now.text[0] != '\0';
    if (are_paths && strcmp(was.text, now.text) == 0)
        return true;
    return !has_word(name, of_model) && (has_word(name, of_node) || are_paths);
}

void differences_split_local(struct differences *differences, bool all, struct differences *local)
{
    uint32_t kept = 0;
    EACH (difference, differences, items) {
        if (either(*difference)->topic == TOPIC_ARGUMENT && (all || is_local(*difference)))
            *APPEND(local, items) = *difference;
        else
            differences->items[kept++] = *difference;
    }
    differences->items_count = kept;
}

/* A long value is shown from a little before the first byte in which it differs. */
static void add_value(struct report *report, const struct setting *setting,
                      const struct setting *other)
{
    if (setting == NULL || setting->value[0] == '\0') {
        report_add(report, "%s", setting == NULL ? "not given" : "given");
        return;
    }
    const char *value = setting->value;
    size_t same = 0;
    while (other != NULL && value[same] != '\0' && value[same] == other->value[same])
        same++;
    size_t from = same + SHOWN_BEFORE > SHOWN_BYTES ? same - SHOWN_BEFORE : 0;
    report_add(report, "%s%.*s%s", from > 0 ? "..." : "", SHOWN_BYTES, value + from,
               strlen(value + from) > SHOWN_BYTES ? "..." : "");
}

void differences_list(const struct differences *differences, const char *whose, size_t room,
                      struct report *report)
{
    size_t end = strlen(report->text) + room;
    EACH (difference, differences, items) {
        uint32_t shown = (uint32_t)(difference - differences->items);
        report_add(report, "%s", shown == 0 ? "" : "; ");
        if (strlen(report->text) > end) {
            report_add(report, "and %u more", differences->items_count - shown);
            return;
        }
        if (either(*difference)->topic == TOPIC_DATA) {
            report_add(report,
                       "the data differs from %s at the same length, as after an unseeded random "
                       "split, or "
                       "with a folder's listing order, a set or changed files (seed the split, and "
                       "sort what is listed)",
                       whose);
            continue;
        }
        report_add(report, "%.*s is ", SHOWN_BYTES, either(*difference)->name);
        add_value(report, difference->now, difference->was);
        report_add(report, ", but %s is ", whose);
        add_value(report, difference->was, difference->now);
    }
}

struct description description_with_marks(const struct description *base,
                                          const struct description *marks)
{
    struct description marked = {base->steps};
    struct walk walk = {marks, base};
    for (struct difference pair; next_pair(&walk, &pair);) {
        if (varies(pair.was))
            *APPEND(&marked, settings) = (struct setting){TOPIC_ARGUMENT, pair.was->name, "", true};
        else if (pair.now != NULL)
            *APPEND(&marked, settings) = *pair.now;
    }
    return marked;
}
