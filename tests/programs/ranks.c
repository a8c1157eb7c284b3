/* Plays a script of group operations, and checks each result element by element.
 *
 * Each argument is a line: "RANKS VERB KEY=VALUE...", where RANKS is as in 0,2 or *. With round=N
 * it holds only for that start of the workers. An operation is waited for at once, or with async=1
 * at the line "wait". Each adds its error, or "", as a line of JSON to the file log-WORKER. */
#include <paceline.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mirror.h"
#include "script.h"

enum { MOST_GROUPS = 8, MOST_PENDING = 2048, MOST_RANKS = 16 };

struct play {
    const char *line;
    pace_group *group;
    uint32_t rank, size, peer, salt;
    pace_op op;
    size_t count, in_count, out_count;
    uint64_t gives[MOST_RANKS], takes[MOST_RANKS];
    int32_t *in, *out;
    struct mirror shown_in, shown_out;
    pace_task *task;
};

static pace_group *groups[MOST_GROUPS];
static _Thread_local struct play *pending[MOST_PENDING];
static _Thread_local size_t pending_count;

static const char *text_of(const char *line, const char *key)
{
    char pattern[32];
    snprintf(pattern, sizeof pattern, " %s=", key);
    const char *found = strstr(line, pattern);
    return found == NULL ? NULL : found + strlen(pattern);
}

static uint64_t number_of(const char *line, const char *key, uint64_t otherwise)
{
    return text_of(line, key) == NULL ? otherwise : strtoull(text_of(line, key), NULL, 10);
}

static bool is_word(const char *text, const char *word)
{
    return text != NULL && strcspn(text, " ") == strlen(word) &&
           strncmp(text, word, strlen(word)) == 0;
}

static bool says(const char *line, const char *verb)
{
    return is_word(strchr(line, ' ') + 1, verb);
}

/* Returns how many there are. */
static uint32_t read_ranks(const char *list, uint32_t ranks[MOST_RANKS])
{
    uint32_t count = 0;
    for (char *end; list != NULL && count < MOST_RANKS; list = *end == ',' ? end + 1 : NULL)
        ranks[count++] = (uint32_t)strtoul(list, &end, 10);
    return count;
}

static bool names(const char *list, uint32_t rank)
{
    uint32_t ranks[MOST_RANKS];
    for (uint32_t i = read_ranks(list, ranks); i > 0; i--)
        if (list[0] == '*' || ranks[i - 1] == rank)
            return true;
    return false;
}

static uint32_t variable(const char *name)
{
    const char *text = getenv(name);
    return text == NULL ? 0 : (uint32_t)strtoul(text, NULL, 10);
}

static void note(const char *line, const char *error)
{
    FILE *log = open_log();
    fprintf(log, "{\"round\": %u, \"rank\": %u, \"line\": \"%s\", \"error\": \"%s\"}\n",
            variable("TORCHELASTIC_RESTART_COUNT"), variable("RANK"), line, error);
    fclose(log);
    if (error[0] != '\0' && setting("STRICT", 0) != 0) {
        fprintf(stderr, "%s\n", error);
        _exit(1);
    }
}

static int32_t given(const struct play *play, uint32_t rank, size_t index)
{
    return (int32_t)((index * 31 + (size_t)rank * 1009 + play->salt) % 2003) - 1001;
}

static size_t share(const struct play *play, uint32_t giver, uint32_t taker)
{
    return says(play->line, "alltoallv") ? play->count * ((giver + 2 * taker) % 3) : play->count;
}

static pace_op read_op(const char *line)
{
    if (is_word(text_of(line, "op"), "mean"))
        return PACE_MEAN;
    return is_word(text_of(line, "op"), "max") ? PACE_MAX : PACE_SUM;
}

/* A mean is of floats, which the arrays hold as their bits. */
static int32_t element(const struct play *play, int32_t value, uint32_t divisor)
{
    if (play->op == PACE_MEAN)
        memcpy(&value, &(float){(float)value / (float)divisor}, sizeof value);
    return value;
}

static int32_t combined(const struct play *play, size_t index)
{
    int32_t total = play->op == PACE_MAX ? INT32_MIN : 0;
    uint32_t absent[MOST_RANKS];
    for (uint32_t rank = 0; rank < play->size; rank++) {
        int32_t one = given(play, rank, index);
        if (play->op == PACE_MAX)
            total = one > total ? one : total;
        else if (!names(text_of(play->line, "without"), rank))
            total += one;
    }
    return element(play, total, play->size - read_ranks(text_of(play->line, "without"), absent));
}

/* Whether the next `count` of the result are those of `rank`'s input from `first` on. */
static bool follows(const struct play *play, const int32_t **at, uint32_t rank, size_t first,
                    size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (*(*at)++ != given(play, rank, first + i))
            return false;
    return true;
}

static bool is_right(const struct play *play, const int32_t *out)
{
    const char *line = play->line;
    bool right = true;
    if (play->out_count == 0)
        return true;
    if (strstr(line, "reduce") != NULL) {
        size_t first = says(line, "reduce_scatter") ? play->rank * play->count : 0;
        /* The inputs repeat. */
        for (size_t i = 0; i < play->count; i++)
            right &= out[i] == (i < 2003 ? combined(play, first + i) : out[i - 2003]);
        return right;
    }
    if (says(line, "receive"))
        return (play->peer == PACE_ANY_RANK || play->peer == pace_task_source(play->task)) &&
               follows(play, &out, pace_task_source(play->task), 0, play->count);
    if (says(line, "broadcast") || says(line, "scatter"))
        return follows(play, &out, play->peer, says(line, "scatter") ? play->rank * play->count : 0,
                       play->count);
    for (uint32_t rank = 0; rank < play->size; rank++) {
        size_t first = 0;
        for (uint32_t before = 0; strstr(line, "alltoall") != NULL && before < play->rank; before++)
            first += share(play, rank, before);
        right = right && follows(play, &out, rank, first, share(play, rank, play->rank));
    }
    return right;
}

static void measure(struct play *play)
{
    const char *line = play->line;
    bool root = play->rank == play->peer;
    size_t all = play->count * play->size;
    play->in_count = strstr(line, "scatter") != NULL ? all : play->count;
    play->out_count = strstr(line, "gather") != NULL ? all : play->count;
    if (((says(line, "reduce") || says(line, "gather")) && !root) || says(line, "send") ||
        says(line, "barrier") || (says(line, "broadcast") && root))
        play->out_count = 0;
    if (strstr(line, "alltoall") == NULL)
        return;
    play->in_count = play->out_count = 0;
    for (uint32_t rank = 0; rank < play->size; rank++) {
        play->in_count += play->gives[rank] = share(play, play->rank, rank);
        play->out_count += play->takes[rank] = share(play, rank, play->rank);
    }
}

static pace_status call(struct play *play, void *in, void *out)
{
    const char *line = play->line;
    pace_group *group = play->group;
    pace_task **task = &play->task;
    pace_dtype type = is_word(text_of(line, "type"), "u32") ? PACE_U32 : PACE_I32;
    if (play->op == PACE_MEAN)
        type = PACE_F32;
    uint32_t tag = (uint32_t)number_of(line, "tag", 0);
    size_t count = play->count;
    if (says(line, "allreduce"))
        return pace_allreduce(group, in, out, count, type, play->op, task);
    if (says(line, "reduce"))
        return pace_reduce(group, in, out, count, type, play->op, play->peer, task);
    if (says(line, "reduce_scatter"))
        return pace_reduce_scatter(group, in, out, count, type, play->op, task);
    if (says(line, "broadcast"))
        return pace_broadcast(group, play->rank == play->peer ? in : out, count, type, play->peer,
                              task);
    if (says(line, "allgather"))
        return pace_allgather(group, in, out, count, type, task);
    if (says(line, "gather"))
        return pace_gather(group, in, out, count, type, play->peer, task);
    if (says(line, "scatter"))
        return pace_scatter(group, in, out, count, type, play->peer, task);
    if (says(line, "alltoall"))
        return pace_alltoall(group, in, out, count, type, task);
    if (says(line, "alltoallv"))
        return pace_alltoallv(group, in, play->gives, out, play->takes, type, task);
    if (says(line, "send"))
        return pace_send(group, in, count, type, play->peer, tag, task);
    if (says(line, "receive"))
        return pace_receive(group, out, count, type, play->peer, tag, task);
    if (!says(line, "barrier"))
        abort();
    return pace_barrier(group, task);
}

static void discard(struct play *play)
{
    pace_task_free(play->task);
    free(play->in);
    free(play->out);
    free(play);
}

static void finish(struct play *play)
{
    if (pace_task_wait(play->task, PACE_FOREVER) != PACE_OK) {
        note(play->line, pace_task_error(play->task));
    } else {
        mirror_get(play->shown_out, play->out, play->out_count * sizeof *play->out);
        const int32_t *lent = pace_task_data(play->task);
        note(play->line, is_right(play, lent != NULL ? lent : play->out) ? "" : "a wrong result");
    }
    discard(play);
}

static void start(const char *line, pace_group *group, uint32_t repeat)
{
    struct play *play = calloc(1, sizeof *play);
    *play = (struct play){.line = line,
                          .group = group,
                          .rank = pace_group_rank(group),
                          .size = pace_group_size(group),
                          .peer = (uint32_t)number_of(line, "peer", says(line, "receive") ? -1 : 0),
                          .salt = (uint32_t)number_of(line, "tag", 0) + repeat,
                          .op = read_op(line),
                          .count = number_of(line, "count", 5)};
    measure(play);
    play->in = malloc((play->in_count + 1) * sizeof *play->in);
    play->out = calloc(play->out_count + 1, sizeof *play->out);
    for (size_t i = 0; i < play->in_count; i++)
        play->in[i] = element(play, given(play, play->rank, i), 1);
    play->shown_in = mirror_new(play->in, play->in_count * sizeof *play->in);
    play->shown_out = mirror_new(play->out, play->out_count * sizeof *play->out);
    void *out = text_of(line, "lent") != NULL ? NULL : play->shown_out.shown;
    if (call(play, play->shown_in.shown, out) != PACE_OK) {
        note(line, pace_group_error(group));
        discard(play);
        return;
    }
    /* The library has said that it is done with the input. */
    memset(play->in, 1, play->in_count * sizeof *play->in);
    mirror_put(play->shown_in, play->in, play->in_count * sizeof *play->in);
    if (text_of(line, "async") != NULL)
        pending[pending_count++] = play;
    else
        finish(play);
}

static void *perform(void *argument)
{
    const char *line = argument;
    pace_group **group = &groups[number_of(line, "group", 0)];
    uint32_t ranks[MOST_RANKS];
    if (text_of(line, "held") != NULL)
        hold();
    if (says(line, "subset")) {
        pace_group *parent = groups[number_of(line, "parent", 0)];
        if (pace_group_subset(parent, ranks, read_ranks(text_of(line, "ranks"), ranks), group) < 0)
            note(line, pace_group_error(parent));
    } else if (says(line, "close")) {
        pace_group_free(*group);
        *group = NULL;
    } else if (says(line, "abort")) {
        pace_group_abort(*group, "it was told to");
    } else if (says(line, "wait")) {
        for (size_t i = 0; i < pending_count; i++)
            finish(pending[i]);
        pending_count = 0;
    } else if (says(line, "exit")) {
        _exit((int)number_of(line, "status", 0));
    } else if (says(line, "die")) {
        raise(SIGKILL);
    } else if (says(line, "hold")) {
        hold();
    } else {
        for (uint32_t repeat = 0; repeat < number_of(line, "times", 1); repeat++)
            start(line, *group, repeat);
    }
    return NULL;
}

static void open_group(void)
{
    if (pace_group_new(&groups[0]) != PACE_OK)
        note("open", pace_group_error(groups[0]));
    pace_group_set_stream(groups[0], mirror_open(NULL, pace_gpu()));
}

int main(int argc, char **argv)
{
    pthread_t threads[MOST_GROUPS];
    size_t threads_count = 0;
    uint32_t round = variable("TORCHELASTIC_RESTART_COUNT");
    bool opened = false;
    for (int i = 1; i < argc; i++) {
        if (!names(argv[i], variable("RANK")) || number_of(argv[i], "round", round) != round)
            continue;
        if (!opened && !says(argv[i], "exit") && !says(argv[i], "die")) {
            open_group();
            opened = true;
        }
        if (text_of(argv[i], "thread") != NULL)
            pthread_create(&threads[threads_count++], NULL, perform, argv[i]);
        else
            perform(argv[i]);
    }
    while (threads_count > 0)
        pthread_join(threads[--threads_count], NULL);
    for (size_t i = 0; i < MOST_GROUPS; i++)
        pace_group_free(groups[i]);
    return 0;
}
