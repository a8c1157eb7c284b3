#include "broker/coord_contact.h"

#include "broker/transport/hearing.h"

#include <string.h>

/* A reply that TCP has to send again is late by some round trips. */
enum { RESEND_TRIPS = 4 };

void coord_contact_follow(struct broker *broker, const struct term *term)
{
    broker->has_heard_term &= term->id == broker->term.id;
    broker->term = *term;
    /* The new coordinator waits anew for a lost node that had this name. */
    broker->name_taken_since_ms = NEVER;
    heartbeat_soon(broker);
}

bool coord_contact_accepts(struct broker *broker, const struct message *message)
{
    if (broker->term.id != 0 && message->envelope.term != broker->term.id)
        return false;
    broker->has_heard_term = true;
    return true;
}

static uint64_t silent_ms(const struct broker *broker)
{
    return broker->now_ms - min_u64(broker->now_ms, broker->heard_at_ms);
}

static uint64_t limit_ms(const struct broker *broker)
{
    uint64_t asked_ms = broker->last_reply->silence_ms;
    return (asked_ms == 0 ? SILENCE_MS : min_u64(asked_ms, EXPIRY_MS)) +
           min_u64(RESEND_TRIPS * broker->heartbeats.round_trip.ms, SILENCE_MS);
}

void coord_contact_advance(struct broker *broker)
{
    links_set_coord(&broker->links, broker->term.id,
                    broker->term.id != 0 && broker->has_heard_term &&
                        2 * silent_ms(broker) < limit_ms(broker));
}

struct coord_contact coord_contact_describe(const struct broker *broker)
{
    struct coord_contact contact = {broker->term.id,
                                    broker->has_heard_term,
                                    silent_ms(broker),
                                    limit_ms(broker),
                                    broker->last_reply->cannot_store,
                                    broker->plan->nodes_count,
                                    .job_has_ended = job_has_ended(broker->plan->outcome)};
    EACH (node, broker->plan, nodes) {
        const struct link *link = links_find(&broker->links, node->incarnation);
        bool is_self = node->incarnation == broker->config.incarnation;
        bool is_heard = link != NULL && !link_is_in_doubt(link, broker->now_ms);
        if (is_self)
            contact.index = (uint32_t)(node - broker->plan->nodes);
        if (strcmp(node->name, broker->term.node) == 0)
            contact.hears_coords_node = is_self || is_heard;
        if (!is_heard)
            continue;
        contact.without_coord += !link->has_coord;
        contact.peer_has_coord |= link->has_coord;
        contact.peers_term = max_u64(contact.peers_term, link->their_term);
    }
    return contact;
}
