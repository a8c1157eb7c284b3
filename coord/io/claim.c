#include "coord/io/claim.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "common/os/clock.h"
#include "common/os/process.h"
#include "common/util/xalloc.h"

enum { WRITE_TRIES = 3, LOOK_MS = 20 };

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

/* The first write has the last record as it was. A copy gets a job id of its own, so that it shares
 * no scratch folder with the original. */
static bool add_record(struct claim *claim, struct error *error)
{
    struct arena *arena = or_abort(arena_new());
    struct message stored = {.type = MSG_RECORD};
    bool ok = database_read_record(claim->database, &stored.record, arena, error);
    if (ok && (stored.record.job_id == 0 || claim->is_of_copy)) {
        stored.record.job_id = random_id();
        ok = database_write(claim->database, &stored, error);
    }
    claim->is_running_fork = stored.record.members_count > 0 && stored.record.origin.step != 0;
    if (ok)
        mirror_add(claim->mirror, &stored);
    arena_free(arena);
    return ok;
}

static enum write_verdict write_record(struct claim *claim, struct error *error)
{
    enum write_verdict verdict = WRITE_AGAIN;
    for (int i = 0; i < WRITE_TRIES && verdict == WRITE_AGAIN; i++)
        verdict = mirror_write(claim->mirror, claim->database, error);
    if (verdict == WRITE_LOST)
        error->text[0] = '\0';
    return verdict;
}

/* It may take minutes, in which the term must be renewed. The process says itself why it fails. */
static int prepare(const struct coord_in_place *in_place, struct claim *claim, struct error *error)
{
    int status = 0;
    enum write_verdict verdict = WRITE_DONE;
    pid_t pid = spawn_self(&(struct spawn){in_place->preparation, .dies_with_parent = true}, error);
    if (pid < 0)
        return EXIT_FAILED;
    for (uint64_t renew_ms = clock_now_ms() + RENEW_MS; waitpid(pid, &status, WNOHANG) == 0;) {
        /* The parent closes its end when this machine is to leave. */
        if (poll(&(struct pollfd){PARENT_FD, POLLIN, 0}, 1, LOOK_MS) > 0)
            kill(pid, SIGKILL);
        if (clock_now_ms() < renew_ms)
            continue;
        if ((verdict = write_record(claim, error)) == WRITE_LOST)
            return EXIT_DEPOSED;
        renew_ms = clock_now_ms() + RENEW_MS;
    }
    if (verdict != WRITE_DONE && write_record(claim, error) != WRITE_DONE)
        return EXIT_DEPOSED;
    if (status == 0)
        return -1;
    mirror_end_term(claim->mirror, JOB_WAITING);
    write_record(claim, error);
    error_set(error, "the job has not begun");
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
    if (write_record(claim, error) != WRITE_DONE)
        return EXIT_DEPOSED;
    return in_place->preparation == NULL || claim->is_running_fork
               ? -1
               : prepare(in_place, claim, error);
}
