/* The node's side of a round, in which all workers are started together; see coord/rounds.c. */
#include <stdlib.h>

#include "broker/core.h"
#include "common/must.h"
#include "common/text.h"

static const struct roll no_roll;

const struct roll *round_roll(const struct broker *broker)
{
    return broker->round.roll_guide == NULL ? &no_roll : &broker->round.roll_guide->guide.roll;
}

void round_fix(struct broker *broker)
{
    if (!broker->round.fixed)
        report_soon(broker);
    broker->round.fixed = true;
}

/* A step loop heals by itself, whatever else its program uses. */
bool round_is_fixed(const struct broker *broker)
{
    return broker->round.fixed && broker->guide->spec_digest == 0;
}

bool round_is_idle(const struct broker *broker)
{
    EACH (worker, broker, workers)
        if (worker->process.running)
            return false;
    return true;
}

bool broker_has_lost_master(const struct broker *broker)
{
    return broker->workers_count > 0 && broker->ranking.world_size > 1 &&
           broker->ranking.ranks.begin == 0 && broker->workers[0].process.gone &&
           broker->guide->spec_digest == 0;
}

/* Also before the ranks are known to be fixed: the others may already have met the dead one. */
void round_on_death(struct broker *broker, struct casualty casualty)
{
    struct round_state *round = &broker->round;
    if (round->casualty == NULL)
        round->follows = round->broken != NULL;
    if (round->casualty == NULL || (casualty.final && !round->final))
        must_replace(&round->casualty, "%s", casualty.text);
    round->casualty_at_ms = min_u64(round->casualty_at_ms, broker->now_ms);
    round->excused |= casualty.excused;
    round->final |= casualty.final;
}

void round_report(const struct broker *broker, struct report *report)
{
    const struct round_state *round = &broker->round;
    report->round = (struct round_facts){round->number, round->failures, round->fixed, round->over,
                                         round->broken};
    if (round->casualty != NULL)
        report->casualty =
            (struct casualty){round->casualty, broker->now_ms - round->casualty_at_ms,
                              round->excused, round->final, round->follows};
    report->idle = round_is_idle(broker);
    report->grouped = broker->world != NULL;
    report->roll = round->roll_digest;
    report->master_port = broker->config.master_port;
}

void round_clear(struct broker *broker)
{
    struct round_state *round = &broker->round;
    world_clear(broker);
    message_unref(round->roll_guide);
    free(round->broken);
    free(round->casualty);
    *round = (struct round_state){
        .fixed = round->fixed, .missed_letters = round->missed_letters, .casualty_at_ms = NEVER};
}

static void begin(struct broker *broker, const struct round_facts *next)
{
    round_clear(broker);
    broker->round.number = next->number;
    broker->round.failures = next->failures;
    broker->ranking = (struct ranking){0};
    EACH (worker, broker, workers)
        roster_begin_round(worker);
    report_soon(broker);
}

static void take_roll(struct broker *broker, struct message *message)
{
    struct round_state *round = &broker->round;
    uint64_t digest = codec_digest(&roll_schema, &message->guide.roll);
    if (digest == round->roll_digest)
        return;
    message_unref(round->roll_guide);
    round->roll_guide = message_ref(message);
    round->roll_digest = digest;
    world_on_new_roll(broker);
}

void round_on_guide(struct broker *broker, struct message *message)
{
    const struct guide *guide = &message->guide;
    struct round_state *round = &broker->round;
    if (guide->round.number > round->number && round_is_idle(broker))
        begin(broker, &guide->round);
    if (guide->round.number < round->number)
        return;
    round->fixed |= guide->round.fixed;
    if (text_is_set(guide->round.broken) && guide->round.number == round->number)
        world_break(broker, guide->round.broken);
    if (!round->over && (guide->round.over || guide->round.number > round->number)) {
        round->over = true;
        world_break(broker, "this node was out of touch, and the job has restarted without it");
        report_soon(broker);
    }
    /* The world's ranks are the ranking's, which a node keeps for as long as it is in a round. */
    if (guide->round.number > round->number || guide->ranking.world_size == 0 ||
        (broker->world != NULL && !covers_equal(guide->ranking.ranks, broker->ranking.ranks)))
        return;
    broker->ranking = guide->ranking;
    if (guide->roll.nodes_count > 0)
        take_roll(broker, message);
}
