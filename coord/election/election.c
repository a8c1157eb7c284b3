#include "coord/election/election.h"

enum {
    /* The place is read often just after the coordinator has fallen silent, and seldom once that
     * has lasted. Each further node adds to the pause, so that many do not flood the place. */
    QUICK_READ_MS = 100,
    SLOW_READ_MS = 1500,
    READ_MS_PER_NODE = 5,
    /* Each node waits this much longer than the one before it, so that few stand at once. */
    TURN_MS = 50,
    MOST_TURNS = 10,
    /* A record may only look old, by a wrong clock. This is time enough to see it renewed. */
    LEAST_WATCH_MS = RENEW_MS + SLOW_READ_MS,
    /* A machine that would change the job's options leaves it to the job's own nodes so long. */
    DEFERENCE_MS = 60000,
    MOST_DOUBLINGS = 5,
};

static bool has_contact(const struct election *election)
{
    return election->contact_at_ms != 0 &&
           election->now_ms <= election->contact_at_ms + 3 * (uint64_t)HEARTBEAT_MS;
}

/* The node has heard the coordinator that the place names. */
static bool has_heard(const struct election *election)
{
    return has_contact(election) && election->contact.has_heard &&
           election->contact.term == election->term.id;
}

static bool own_coord_is_gone(const struct election *election)
{
    return !election->has_coord && election->own_term == election->term.id;
}

static bool is_in_doubt(const struct election *election)
{
    const struct coord_contact *contact = &election->contact;
    return !has_heard(election) || 2 * contact->silent_ms >= contact->limit_ms ||
           contact->cannot_store || contact->peers_term > election->term.id ||
           election->term.is_over || own_coord_is_gone(election);
}

static void abstain(struct election *election, uint64_t ms)
{
    election->abstain_until_ms = max_u64(election->abstain_until_ms, election->now_ms + ms);
}

static void on_read(struct election *election, const struct election_event *event,
                    struct election_actions *actions)
{
    const struct term *found = &event->found;
    bool is_new_term = !election->has_read || found->id != election->term.id;
    bool has_changed = !election->has_read || !terms_equal(found, &election->term);
    bool is_alive = election->has_read && (has_changed || election->is_alive);
    if (has_changed || election->expires_at_ms == NEVER)
        election->expires_at_ms = election->now_ms + EXPIRY_MS;
    if (!election->has_read)
        election->expires_at_ms -= min_u64(event->age_ms, EXPIRY_MS - LEAST_WATCH_MS);
    if (has_changed)
        election->vain_tries = 0;
    if (has_changed && event->is_unlike && found->nodes_up > 0)
        abstain(election, DEFERENCE_MS - min_u64(event->age_ms, DEFERENCE_MS));
    if (is_new_term) {
        election->term_seen_ms = election->now_ms;
        election->outnumbers_since_ms = 0;
    }
    election->wrote_in_doubt |= has_changed && election->read_in_doubt;
    election->read_in_doubt |=
        election->doubt_since_ms != 0 && election->read_at_ms >= election->doubt_since_ms;
    actions->follow = found->address[0] != '\0' && !found->is_over &&
                      (is_new_term || is_alive != election->is_alive);
    /* A run that has both begun and ended since the first read was this machine's too. */
    actions->job_is_over = found->is_over && job_has_ended(found->outcome) && is_alive;
    actions->end_coord = election->has_coord && found->id != election->own_term &&
                         term_number(found->id) >= term_number(election->own_term);
    election->term = *found;
    election->is_alive = is_alive;
    election->has_read = true;
    election->written_ms_ago = event->age_ms;
    election->highest_term = max_u64(election->highest_term, found->id);
}

static void on_coord_exit(struct election *election, bool has_failed)
{
    election->has_coord = false;
    election->next_read_ms = 0;
    /* The first crash may be chance. After another, the others get their turn first. */
    if (has_failed && election->failures++ > 0)
        abstain(election, (uint64_t)RENEW_MS << min_u64(election->failures, MOST_DOUBLINGS));
    if (!election->has_won)
        abstain(election,
                (uint64_t)HEARTBEAT_MS << min_u64(election->vain_tries++, MOST_DOUBLINGS));
}

static void track_doubt(struct election *election)
{
    const struct coord_contact *contact = &election->contact;
    if (!is_in_doubt(election)) {
        election->doubt_since_ms = election->outnumbers_since_ms = 0;
        election->read_in_doubt = election->wrote_in_doubt = false;
        return;
    }
    if (election->doubt_since_ms == 0)
        election->doubt_since_ms = election->now_ms;
    bool outnumbers = has_contact(election) && contact->silent_ms >= contact->limit_ms &&
                      1 + contact->without_coord > election->term.nodes_up &&
                      contact->without_coord > 0;
    if (!outnumbers)
        election->outnumbers_since_ms = 0;
    else if (election->outnumbers_since_ms == 0)
        election->outnumbers_since_ms = election->now_ms;
}

/* Most of the other nodes have lost the coordinator too, and it has written nothing since. A node
 * that has never heard it cannot tell its death from a broken link. */
static bool has_just_lost_coord(const struct election *election)
{
    const struct coord_contact *contact = &election->contact;
    return has_heard(election) && election->read_in_doubt && !election->wrote_in_doubt &&
           contact->silent_ms >=
               contact->limit_ms + TURN_MS * min_u64(contact->index, MOST_TURNS) &&
           !contact->peer_has_coord && 2 * (1 + contact->without_coord) >= contact->nodes;
}

/* The coordinator lives, but is cut off from more nodes than it has. Such a takeover leaves the job
 * with more nodes than before, so it cannot be undone by another. */
static bool has_long_outnumbered(const struct election *election)
{
    return election->outnumbers_since_ms != 0 &&
           election->now_ms >= election->outnumbers_since_ms + EXPIRY_MS +
                                   TURN_MS * min_u64(election->contact.index, MOST_TURNS);
}

static bool is_vacant(const struct election *election)
{
    /* A record from before a term that is known here has been restored from a copy. */
    return election->term.id == 0 || election->term.is_over || own_coord_is_gone(election) ||
           term_number(election->term.id) < term_number(election->highest_term);
}

static void consider_candidacy(struct election *election, struct election_actions *actions)
{
    bool has_expired = election->read_at_ms >= election->expires_at_ms;
    bool lost_coord = has_just_lost_coord(election);
    if (election->has_coord || election->is_retired || actions->job_is_over ||
        election->now_ms < election->abstain_until_ms || !is_in_doubt(election) ||
        !(is_vacant(election) || has_expired || lost_coord || has_long_outnumbered(election)))
        return;
    uint64_t number = term_number(max_u64(election->highest_term, election->contact.peers_term));
    election->own_term = (number + 1) << TERM_RANDOM_BITS | (uint32_t)election->random++;
    election->has_coord = actions->start_coord = true;
    election->has_won = false;
    actions->candidacy = (struct candidacy){
        election->own_term, election->term, lost_coord && !election->contact.hears_coords_node,
        has_expired && election->contact_at_ms == 0 ? election->written_ms_ago : 0};
}

static uint64_t read_pause_ms(const struct election *election)
{
    uint64_t since_ms = max_u64(election->doubt_since_ms, election->term_seen_ms);
    bool is_recent = election->now_ms < since_ms + 2 * (uint64_t)SILENCE_MS &&
                     election->expires_at_ms != NEVER && election->contact_at_ms != 0;
    return (is_recent ? QUICK_READ_MS : SLOW_READ_MS) +
           READ_MS_PER_NODE * (uint64_t)election->contact.nodes;
}

/* What was seen before this process was frozen says nothing of the time since. */
static void discount_absence(struct election *election, uint64_t now_ms)
{
    if (election->now_ms == 0 || now_ms - election->now_ms < LEAST_PATIENCE_MS)
        return;
    election->expires_at_ms = election->has_read ? NEVER : 0;
    election->outnumbers_since_ms = 0;
}

struct election_actions election_step(struct election *election, const struct election_event *event)
{
    struct election_actions actions = {.wake_at_ms = event->now_ms + QUICK_READ_MS};
    discount_absence(election, event->now_ms);
    election->now_ms = event->now_ms;
    switch (event->kind) {
    case ELECTION_TIME:
        break;
    case ELECTION_CONTACT:
        election->contact = event->contact;
        election->contact_at_ms = event->now_ms;
        break;
    case ELECTION_READ:
    case ELECTION_READ_FAILED:
        election->is_reading = false;
        if (event->kind == ELECTION_READ)
            on_read(election, event, &actions);
        else
            election->expires_at_ms = NEVER;
        if (election->next_read_ms != 0)
            election->next_read_ms = election->read_at_ms + read_pause_ms(election);
        break;
    case ELECTION_WON:
        election->has_won = true;
        election->next_read_ms = 0;
        break;
    case ELECTION_COORD_EXITED:
        on_coord_exit(election, event->has_failed);
        break;
    case ELECTION_RETIRE:
        election->is_retired = true;
        break;
    }
    track_doubt(election);
    /* A read from before the last news would only start a candidate that loses. */
    if (event->kind == ELECTION_READ && election->next_read_ms != 0)
        consider_candidacy(election, &actions);
    bool is_urgent = election->next_read_ms == 0;
    if (!election->is_reading && election->now_ms >= election->next_read_ms &&
        (is_urgent || (election->doubt_since_ms != 0 && !election->is_retired))) {
        election->is_reading = actions.read = true;
        election->read_at_ms = election->now_ms;
        election->next_read_ms = NEVER;
    }
    return actions;
}
