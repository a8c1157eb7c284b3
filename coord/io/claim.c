#include "coord/io/claim.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/os/clock.h"
#include "common/os/thread.h"
#include "common/util/xalloc.h"

enum { WRITE_TRIES = 3 };

/* A database that cannot be loaded is no fault if the place has moved on, or is out of reach. */
static int load(struct place *place, const struct coord_options *options,
                struct place_record *found, struct claim *claim, struct error *error)
{
    const struct term *after = &options->in_place->candidacy.after;
    struct place_record now;
    struct error ignored;
    if (!place_read_record(place, found, error))
        return EXIT_DEPOSED;
    error->text[0] = '\0';
    if (!terms_equal(&found->term, after))
        return EXIT_DEPOSED;
    if ((claim->database = mirror_load(place, found, options->dir, error)) != NULL)
        return -1;
    bool is_same = place_read_record(place, &now, &ignored) && terms_equal(&now.term, after);
    json_decref(now.json);
    return is_same ? EXIT_FAILED : EXIT_DEPOSED;
}

/* The first write has the last record as it was, or a new job's id. */
static bool add_record(struct claim *claim, struct error *error)
{
    struct arena *arena = or_abort(arena_new());
    struct message stored = {.type = MSG_RECORD};
    bool ok = database_read_record(claim->database, &stored.record, arena, error);
    if (ok && stored.record.job_id == 0) {
        stored.record.job_id = random_id();
        ok = database_write(claim->database, &stored, error);
    }
    claim->is_running_fork = stored.record.members_count > 0 && stored.record.origin.step != 0;
    if (ok)
        mirror_add(claim->mirror, &stored);
    arena_free(arena);
    return ok;
}

static enum write_verdict write_first(struct claim *claim, struct error *error)
{
    enum write_verdict verdict = WRITE_AGAIN;
    for (int i = 0; i < WRITE_TRIES && verdict == WRITE_AGAIN; i++)
        verdict = mirror_write(claim->mirror, claim->database, error);
    if (verdict == WRITE_LOST)
        error->text[0] = '\0';
    return verdict;
}

struct preparation {
    const struct coord_in_place *in_place;
    bool ok;
    struct error error;
};

static void *run_preparation(void *argument)
{
    struct preparation *preparation = argument;
    preparation->ok =
        preparation->in_place->prepare(preparation->in_place->context, &preparation->error);
    return NULL;
}

/* It may take minutes, in which the term must be renewed. */
static int prepare(const struct coord_in_place *in_place, struct claim *claim, struct error *error)
{
    struct preparation preparation = {in_place};
    pthread_t thread;
    if (!thread_start(&thread, run_preparation, &preparation)) {
        error_set(error, "cannot start a thread; raise the limit on processes");
        return EXIT_FAILED;
    }
    enum write_verdict verdict = WRITE_DONE;
    while (!thread_join(thread, RENEW_MS))
        if ((verdict = mirror_write(claim->mirror, claim->database, error)) == WRITE_LOST)
            _Exit(EXIT_DEPOSED);
    if (verdict != WRITE_DONE && write_first(claim, error) != WRITE_DONE)
        return EXIT_DEPOSED;
    if (preparation.ok)
        return -1;
    mirror_end_term(claim->mirror, JOB_WAITING);
    write_first(claim, error);
    *error = preparation.error;
    return EXIT_FAILED;
}

int claim_term(const struct coord_options *options, const struct address *bound,
               struct claim *claim, struct error *error)
{
    const struct coord_in_place *in_place = options->in_place;
    struct place *place = place_open(options->shared_dir, NULL);
    struct place_record found;
    struct address published = in_place->host;
    struct term term = {in_place->candidacy.term};
    published.port = bound->port;
    snprintf(term.node, sizeof term.node, "%s", in_place->node);
    snprintf(term.address, sizeof term.address, "%s", address_format(&published).text);
    int status = load(place, options, &found, claim, error);
    claim->is_of_copy = mirror_is_copy(place, &found);
    claim->mirror = mirror_new(place, &found, &term, in_place->job_flags);
    json_decref(found.json);
    if (status >= 0)
        return status;
    if (!add_record(claim, error))
        return EXIT_FAILED;
    if (write_first(claim, error) != WRITE_DONE)
        return EXIT_DEPOSED;
    return in_place->prepare == NULL || claim->is_running_fork ? -1
                                                               : prepare(in_place, claim, error);
}
