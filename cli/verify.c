/* `paceline checkpoint verify`. A running job's nodes read their own files. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/catalog.h"
#include "cli/commands.h"
#include "common/clock.h"
#include "common/text.h"

enum { POLL_MS = 50, TELL_MS = 3000, PROBLEM_MS = 15000 };

static bool is_through(const struct site *site, uint64_t verification)
{
    bool through = site->inventory.verification == verification;
    EACH (holding, &site->inventory, holdings)
        through &= holding->checked;
    return through;
}

/* A depot with a problem may never get through its files. */
static const struct site *find_busy(const struct catalog *catalog, uint64_t verification,
                                    uint64_t began_ms)
{
    EACH (site, catalog, sites)
        if (!is_through(site, verification) &&
            (!text_is_set(site->inventory.problem) || clock_now_ms() - began_ms < PROBLEM_MS))
            return site;
    return NULL;
}

/* False if the coordinator has gone. */
static bool await_nodes(struct survey *survey, struct ask_catalog request)
{
    uint64_t began_ms = clock_now_ms();
    uint64_t tell_at_ms = began_ms + TELL_MS;
    for (const struct site *busy;
         (busy = find_busy(&survey->catalog, request.verification, began_ms)) != NULL;) {
        if (clock_now_ms() >= tell_at_ms) {
            say("waiting for %s to read its files", busy->node);
            tell_at_ms = NEVER;
        }
        poll(NULL, 0, POLL_MS);
        if (!survey_refresh(survey, request))
            return false;
    }
    return true;
}

struct verdict {
    struct strings lines; /* Each about one file or folder. */
    uint32_t sound, lost_shares;
    bool flawed;
};

static void add_line(struct verdict *verdict, const char *line)
{
    EACH (known, &verdict->lines, items)
        if (strcmp(*known, line) == 0)
            return;
    strings_add(&verdict->lines, "%s", line);
}

static void add_flaw(struct verdict *verdict, const struct survey *survey, const struct site *site,
                     const char *flaw)
{
    struct error line;
    error_set(&line, "%s%s%s", survey->answer == NULL ? "" : site->node,
              survey->answer == NULL ? "" : ": ", flaw);
    add_line(verdict, line.text);
    verdict->flawed = true;
}

static void note_absence(struct verdict *verdict, const struct survey *survey,
                         const struct checkpoint *checkpoint, const char *place, uint32_t share)
{
    struct error line;
    EACH (site, &survey->catalog, sites) {
        for (uint32_t i = 0; i < site->inventory.folders_count; i++) {
            if (strcmp(place, placement_name(site->node, site->kind, &site->inventory, i)) != 0)
                continue;
            struct path folder = save_path(site->inventory.folders[i].path, checkpoint->id);
            struct path file = share_path(folder.text, share, checkpoint->files_count);
            if (access(file.text, F_OK) == 0)
                file = path_format("%s/" MANIFEST_FILE, folder.text);
            error_set(&line, "%s is missing", file.text);
            add_flaw(verdict, survey, site, line.text);
            return;
        }
    }
    bool volume = strcmp(place, VOLUME_NAME) == 0;
    bool lost = survey->all_here && !volume;
    error_set(&line, "the %s%s is %s", volume ? "" : "folder of ", place,
              lost ? "missing, with its copies" : "not here, so its copies were not checked");
    add_line(verdict, line.text);
    verdict->flawed |= lost;
}

static void judge_share(struct verdict *verdict, const struct survey *survey,
                        const struct checkpoint *checkpoint, uint32_t share)
{
    struct founds founds = survey_find(survey, checkpoint, share);
    uint32_t before = verdict->sound;
    EACH (found, &founds, items) {
        struct error foreign;
        error_set(&foreign, "%s is damaged: it is not the share that was published",
                  share_path(found_folder(*found).text, share, checkpoint->files_count).text);
        if (found_is_sound(*found, checkpoint))
            verdict->sound++;
        else
            add_flaw(verdict, survey, found->site,
                     text_is_set(found->holding->flaw) ? found->holding->flaw : foreign.text);
    }
    EACH (placement, checkpoint, placements) {
        bool seen = (placement->shares >> share & 1) == 0;
        EACH (found, &founds, items)
            seen |= strcmp(found_place(*found), placement->name) == 0;
        if (!seen)
            note_absence(verdict, survey, checkpoint, placement->name, share);
    }
    verdict->lost_shares += verdict->sound == before && !survey->one_node;
    free(founds.items);
}

static bool judge(const struct survey *survey, const struct checkpoint *checkpoint)
{
    struct verdict verdict = {0};
    for (uint32_t share = 0; share < checkpoint->files_count; share++)
        judge_share(&verdict, survey, checkpoint, share);
    printf("step %" PRIu64 ": ", checkpoint->id.state.step);
    if (verdict.lost_shares > 0)
        printf("cannot be loaded from here: no sound copy of %u of its %u share%s was found\n",
               verdict.lost_shares, checkpoint->files_count, plural(checkpoint->files_count));
    else if (verdict.flawed)
        puts(survey->one_node ? "damaged on this node"
                              : "damaged, but each share has a sound copy, from which the running "
                                "job repairs it");
    else
        printf("sound, in %u file%s\n", verdict.sound, plural(verdict.sound));
    EACH (line, &verdict.lines, items)
        printf("  %s\n", text_tamed(*line).text);
    strings_clear(&verdict.lines);
    return !verdict.flawed && verdict.lost_shares == 0;
}

int command_verify(const struct options *options)
{
    struct survey survey;
    struct ask_catalog request = {.verification = random_id()};
    bool ok = survey_open(&survey, options, request);
    if (ok && survey.answer != NULL && !await_nodes(&survey, request)) {
        ok = !client_is_live(&survey.client);
        if (ok) {
            survey_close(&survey, true);
            ok = survey_open(&survey, options, request);
        }
    }
    if (!ok)
        return survey_close(&survey, false);
    bool sound = true;
    EACH (checkpoint, &survey.catalog, checkpoints)
        sound &= judge(&survey, checkpoint);
    EACH (site, &survey.catalog, sites) {
        if (survey.answer == NULL || is_through(site, request.verification))
            continue;
        printf("%s could not check all its files: %s\n", site->node,
               text_tamed(site->inventory.problem).text);
        sound = false;
    }
    if (survey.catalog.checkpoints_count == 0)
        puts("there is no checkpoint yet");
    int status = survey_close(&survey, true);
    return sound ? status : EXIT_FAILED;
}
