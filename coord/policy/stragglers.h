/* stragglers.h: where a straggler is detected.
 *
 * A holder is late once others have delivered their part of the step, and it has kept them waiting
 * for longer than the patience. While nobody has delivered, nobody is waiting, so all may pause
 * together. A late holder causes a change of plan, in which plan/slots.c benches it. Dead nodes are
 * membership/presence.h's concern. */
#ifndef PACE_COORD_POLICY_STRAGGLERS_H
#define PACE_COORD_POLICY_STRAGGLERS_H

#include "coord/context.h"

/* How far the holders have come with the current step, or with the last save. */
struct step_progress {
    uint64_t patience_ms;
    uint32_t holders, done;
    uint64_t first_done_ms, half_done_ms;
    bool spare; /* A follower is ready to take over from a sole holder. */
};

/* How long a late worker is waited for. */
uint64_t stragglers_patience_ms(const struct coord *coord);

/* How long a silent node is waited for. */
uint64_t stragglers_silence_ms(const struct coord *coord);

struct step_progress stragglers_step_progress(const struct coord *coord);

/* The time at which a holder becomes a straggler, or NEVER. */
uint64_t stragglers_deadline(const struct coord *coord, const struct step_progress *progress,
                             const struct node *node, uint32_t index);

/* Whether some holder is late, or has left the loop or run dry while another worker could go on. */
bool stragglers_are_overdue(struct coord *coord);

/* Notes that a sole holder has been benched in favour of a follower. */
void stragglers_count_swap(struct coord *coord);

#endif
