#include "coord/integrity/drift.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/integrity/rollback.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/record.h"
#include "coord/membership/nodes.h"

enum {
    /* After a difference, the votes that are still to come are awaited for this long. */
    VOTING_MS = 2000,
    MAX_COMPARISONS = 256,
    /* Copies that only undo rounding are at least this far apart. */
    COPY_STEPS = 1000,
    COPY_MS = 60000,
    /* Workers that round differently show it in their first steps together. */
    ENOUGH_AGREEMENTS = 4,
};

static void forget(struct drift *drift, struct comparison *comparison)
{
    DL_DELETE(drift->comparisons, comparison);
    EACH (variant, comparison, variants)
        message_unref(variant->heartbeat);
    free(comparison->variants);
    free(comparison->votes);
    free(comparison);
}

void drift_clear(struct drift *drift)
{
    while (drift->comparisons != NULL)
        forget(drift, drift->comparisons);
}

static struct comparison *find_or_add(struct drift *drift, const struct check_order *order)
{
    struct comparison *comparison;
    struct comparison *least_needed = NULL;
    uint32_t count = 0;
    DL_FOREACH (drift->comparisons, comparison) {
        if (check_orders_match(&comparison->order, order))
            return comparison;
        if (least_needed == NULL ||
            (least_needed->order.kind == CHECK_WHOLE && comparison->order.kind != CHECK_WHOLE))
            least_needed = comparison;
        count++;
    }
    if (count >= MAX_COMPARISONS)
        forget(drift, least_needed);
    comparison = xcalloc(1, sizeof *comparison);
    comparison->order = *order;
    comparison->strict = true;
    DL_APPEND(drift->comparisons, comparison);
    return comparison;
}

static const struct fingerprint_part *damage_between(const struct coord *coord,
                                                     const struct comparison *comparison,
                                                     uint32_t variant, uint32_t other)
{
    uint64_t step = comparison->order.state.step;
    return fingerprint_damage(
        comparison->variants[variant].fingerprint, comparison->variants[other].fingerprint,
        step - (coord->drift.together_at <= step ? coord->drift.together_at : 0),
        comparison->strict);
}

static bool has_all_holders(const struct comparison *comparison)
{
    uint32_t count = 0;
    EACH (vote, comparison, votes)
        count += vote->holder < comparison->order.holders;
    return count >= comparison->order.holders;
}

/* Whether any difference in this fingerprint counts as damage. If it was rounding after all, it
 * comes back after the rollback, and is accepted then. */
static bool rounds_alike(const struct coord *coord, const struct node *node,
                         const struct fingerprint *fingerprint)
{
    return !coord->drift.mixed && !coord->job.record.spec.stream &&
           node->drift.agreements[fingerprint->worker] >= ENOUGH_AGREEMENTS &&
           fingerprint->order.state.step > coord->rollback.recheck.compare_at;
}

static void count_agreement(struct coord *coord, const struct comparison *comparison)
{
    uint64_t step = comparison->order.state.step;
    if (comparison->order.kind == CHECK_WHOLE && !coord->drift.mixed)
        coord->drift.together_at = step;
    if (comparison->votes_count < 2 || step <= coord->drift.agreed_at)
        return;
    coord->drift.agreed_at = step;
    bool alike = !coord->drift.mixed;
    EACH (vote, comparison, votes) {
        struct node *node = nodes_find(coord, vote->node);
        if (node != NULL && node->drift.agreements[vote->worker] < ENOUGH_AGREEMENTS)
            node->drift.agreements[vote->worker]++;
        alike &= node != NULL && node->drift.agreements[vote->worker] >= ENOUGH_AGREEMENTS;
    }
    record_set_rounds_alike(coord, alike);
}

static void compare_modes(struct coord *coord, const struct node *node,
                          const struct fingerprint *fingerprint, const struct fingerprint *first)
{
    bool frozen = fingerprint->frozen != first->frozen;
    if (coord->drift.told_of_modes || !(frozen || fingerprint->modes != first->modes))
        return;
    coord->drift.told_of_modes = true;
    events_emit(coord, EVENT_REPLICA_DRIFT, node->name, NULL,
                "after %" PRIu64
                " step%s %s.%u differs from another worker in '%s'; that does harm "
                "only if they also differ while they compute",
                fingerprint->order.state.step, plural(fingerprint->order.state.step), node->name,
                fingerprint->worker, frozen ? FROZEN_KEY : MODES_KEY);
}

static void take_vote(struct coord *coord, const struct node *node,
                      const struct fingerprint *fingerprint)
{
    struct comparison *comparison = find_or_add(&coord->drift, &fingerprint->order);
    struct vote cast = {node->incarnation, fingerprint->worker, fingerprint->order.holder};
    while (cast.variant < comparison->variants_count &&
           comparison->variants[cast.variant].fingerprint->digest != fingerprint->digest)
        cast.variant++;
    bool is_new = cast.variant == comparison->variants_count;
    EACH (vote, comparison, votes) {
        bool same_worker = vote->node == cast.node && vote->worker == cast.worker;
        if (same_worker && vote->variant == cast.variant)
            return;
        if (vote->holder == cast.holder)
            cast.holder = UINT32_MAX;
    }
    if (is_new)
        *APPEND(comparison, variants) = (struct variant){message_ref(node->message), fingerprint};
    *APPEND(comparison, votes) = cast;
    compare_modes(coord, node, fingerprint, comparison->variants->fingerprint);
    comparison->strict &= rounds_alike(coord, node, fingerprint);
    comparison->corrupt |=
        text_is_set(fingerprint->not_finite) ||
        (is_new && cast.variant > 0 && damage_between(coord, comparison, cast.variant, 0) != NULL);
    if (cast.variant > 0 && !comparison->awaits_verdict && (is_new || comparison->corrupt)) {
        comparison->awaits_verdict = true;
        comparison->judge_at_ms = coord->now_ms + VOTING_MS;
    }
    if (comparison->variants_count == 1 && has_all_holders(comparison))
        count_agreement(coord, comparison);
    if (comparison->order.kind != CHECK_SAMPLE)
        context_request_reconcile(coord);
}

void drift_on_heartbeat(struct coord *coord, const struct node *node)
{
    EACH (fingerprint, node->heartbeat, fingerprints) {
        const struct check_order *order = &fingerprint->order;
        if (!lineage_contains(&coord->job.record.lineage, order->state) ||
            fingerprint->worker >= node->heartbeat->workers_count)
            continue;
        if (order->kind != CHECK_WEIGHTS)
            take_vote(coord, node, fingerprint);
        if (text_is_set(fingerprint->not_finite))
            rollback_on_not_finite(coord, node, fingerprint);
    }
}

/* Counts the votes for a variant, and with `roughly` also for those that only round differently. */
static uint32_t count_votes(const struct coord *coord, const struct comparison *comparison,
                            uint32_t variant, bool roughly)
{
    uint32_t count = 0;
    EACH (vote, comparison, votes)
        count += vote->variant == variant ||
                 (roughly && damage_between(coord, comparison, vote->variant, variant) == NULL);
    return count;
}

static const struct vote *find_winner(const struct coord *coord,
                                      const struct comparison *comparison)
{
    const struct vote *winner = comparison->votes;
    uint32_t most = 0;
    for (uint32_t variant = 0; variant < comparison->variants_count; variant++) {
        uint32_t count = count_votes(coord, comparison, variant, comparison->corrupt);
        if (count <= most)
            continue;
        most = count;
        for (winner = comparison->votes; winner->variant != variant; winner++)
            continue;
    }
    return winner;
}

static struct strbuf name_voter(const struct coord *coord, const struct vote *vote)
{
    const struct node *node = nodes_find(coord, vote->node);
    struct strbuf name = {"a worker that has gone"};
    if (node != NULL)
        strbuf_set(&name, "%s.%u", node->name, vote->worker);
    return name;
}

static struct strbuf name_part(const struct fingerprint_part *part)
{
    struct strbuf name;
    strbuf_set(&name, "'%s'", part->name);
    if (part->leaves > 1)
        strbuf_set(&name, "the %u entries from %s on", part->leaves, name.text);
    return name;
}

static void order_reload(struct coord *coord, const struct vote *vote)
{
    struct node *node = nodes_find(coord, vote->node);
    if (node == NULL)
        return;
    node->drift.reloads[vote->worker] = true;
    context_request_change(coord);
}

void drift_clear_reloads(struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        memset(node->drift.reloads, 0, sizeof node->drift.reloads);
}

/* Two variants that are too far apart may both be close to the winner. */
static bool has_damage(const struct coord *coord, const struct comparison *comparison)
{
    const struct vote *winner = find_winner(coord, comparison);
    for (uint32_t i = 0; i < comparison->variants_count; i++)
        if (text_is_set(comparison->variants[i].fingerprint->not_finite) ||
            damage_between(coord, comparison, i, winner->variant) != NULL)
            return true;
    return false;
}

/* The same damage may show in several comparisons until the next plan has its worker reload. It
 * counts only once. */
static void count_against(const struct coord *coord, struct node *node, uint32_t worker,
                          struct state_version state)
{
    if (state.plan <= node->drift.outvoted_under[worker])
        return;
    node->drift.outvoted_under[worker] = record_last_plan_with_base(coord);
    if (node->drift.outvoted[worker] < UINT8_MAX)
        node->drift.outvoted[worker]++;
}

static void judge_damage(struct coord *coord, const struct comparison *comparison)
{
    const struct vote *winner = find_winner(coord, comparison);
    uint64_t step = comparison->order.state.step;
    bool has_majority =
        2 * count_votes(coord, comparison, winner->variant, true) > comparison->votes_count;
    struct strbuf first = {""};
    struct range entries = {0};
    EACH (vote, comparison, votes) {
        const struct fingerprint_part *part =
            damage_between(coord, comparison, vote->variant, winner->variant);
        struct node *node = has_majority ? nodes_find(coord, vote->node) : NULL;
        struct strbuf name = name_voter(coord, vote);
        struct strbuf text;
        if (part == NULL || (!has_majority && first.text[0] != '\0'))
            continue;
        strbuf_set(&text,
                   "after %" PRIu64 " step%s the state of %s differs from that of %s%s, in %s%s",
                   step, plural(step), name.text, name_voter(coord, winner).text,
                   has_majority ? " and most others" : "", name_part(part).text,
                   has_majority ? "" : ", and no majority says which is right");
        events_emit(coord, EVENT_REPLICA_DRIFT, node == NULL ? NULL : node->name,
                    node == NULL ? NULL : name.text, "%s", text.text);
        if (node != NULL)
            count_against(coord, node, vote->worker, comparison->order.state);
        order_reload(coord, vote);
        if (first.text[0] == '\0') {
            first = text;
            entries = part->entries;
        }
    }
    /* A difference at or before the newest checkpoint is a follower's late vote on a state that the
     * holders have agreed on. */
    if (first.text[0] != '\0' && step > checkpoints_saved_step(coord))
        rollback_on_damage(coord, &(struct damage){step, entries, first.text});
}

static void judge_rounding(struct coord *coord, const struct comparison *comparison)
{
    struct drift *drift = &coord->drift;
    const struct vote *winner = find_winner(coord, comparison);
    if (drift->mixed && (coord->job.head < drift->copied_at + COPY_STEPS ||
                         coord->now_ms < drift->copied_at_ms + COPY_MS))
        return;
    if (!drift->mixed)
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "after %" PRIu64 " step%s the workers' states differ by rounding, as on unlike "
                    "processors; a copy brings them together now and then",
                    comparison->order.state.step, plural(comparison->order.state.step));
    drift->mixed = true;
    record_set_rounds_alike(coord, false);
    drift->together_at = drift->copied_at;
    drift->copied_at = coord->job.head;
    drift->copied_at_ms = coord->now_ms;
    EACH (vote, comparison, votes)
        if (vote->variant != winner->variant &&
            coord->job.head < coord->change.current.plan.stop_at)
            order_reload(coord, vote);
}

static bool is_obsolete(const struct coord *coord, const struct comparison *comparison)
{
    return !lineage_contains(&coord->job.record.lineage, comparison->order.state) ||
           (!comparison->awaits_verdict &&
            comparison->order.state.step < checkpoints_saved_step(coord));
}

void drift_advance(struct coord *coord)
{
    struct comparison *comparison;
    struct comparison *following;
    DL_FOREACH_SAFE (coord->drift.comparisons, comparison, following) {
        if (is_obsolete(coord, comparison)) {
            forget(&coord->drift, comparison);
            continue;
        }
        if (!comparison->awaits_verdict ||
            !(has_all_holders(comparison) || context_is_due(coord, comparison->judge_at_ms)))
            continue;
        comparison->awaits_verdict = false;
        comparison->corrupt = comparison->corrupt && has_damage(coord, comparison);
        if (job_has_ended(coord->job.outcome) && comparison->corrupt &&
            comparison->order.state.step > checkpoints_saved_step(coord))
            rollback_distrust(coord);
        if (coord->job.record.corrupt_from != 0 || job_has_ended(coord->job.outcome))
            continue;
        (comparison->corrupt ? judge_damage : judge_rounding)(coord, comparison);
    }
}

bool drift_doubts(const struct coord *coord, uint64_t step)
{
    const struct comparison *comparison;
    DL_FOREACH (coord->drift.comparisons, comparison)
        if (comparison->corrupt && comparison->order.state.step <= step &&
            comparison->order.state.step > checkpoints_saved_step(coord) &&
            lineage_contains(&coord->job.record.lineage, comparison->order.state))
            return true;
    return coord->job.record.corrupt_from != 0 && coord->job.record.corrupt_from <= step;
}

bool drift_leavers_have_voted(const struct coord *coord, struct state_version state)
{
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && worker->owes_fingerprint &&
                versions_equal(worker->applied, state))
                return false;
    return true;
}

bool drift_leavers_agree(const struct coord *coord, struct state_version state)
{
    const struct comparison *comparison;
    DL_FOREACH (coord->drift.comparisons, comparison)
        if (comparison->order.kind == CHECK_EXIT_SAVE &&
            versions_equal(comparison->order.state, state))
            return comparison->votes_count > 1 && !comparison->corrupt;
    return false;
}

bool drift_approves(const struct coord *coord, struct save_id id)
{
    const struct comparison *comparison;
    DL_FOREACH (coord->drift.comparisons, comparison)
        if (comparison->order.kind == CHECK_WHOLE && comparison->order.plan == id.plan &&
            versions_equal(comparison->order.state, id.state) && has_all_holders(comparison) &&
            !comparison->awaits_verdict)
            return !drift_doubts(coord, id.state.step);
    return false;
}
