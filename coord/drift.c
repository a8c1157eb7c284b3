/* Replicas whose states differ, as the digests that they make at the same steps show. */
#include "common/must.h"
#include "coord/core.h"

/* The latest state that every slot holder has checked. Its plan is 0 if they are not together. */
static struct state_name common_check(const struct coord *coord)
{
    struct state_name common = {0};
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; node_is_member(node) && i < node->report->workers_count; i++) {
            struct state_name state = node->report->workers[i].check.state;
            if (!change_has_slots(coord, node, i) || state.plan == 0)
                continue;
            if (common.plan != 0 && !names_equal(common, state))
                return (struct state_name){0};
            common = state;
        }
    }
    return common;
}

struct majority {
    const struct node *node;
    const struct worker_report *worker;
};

/* A worker with the digest that most have, by Boyer and Moore's vote. */
static struct majority vote(const struct coord *coord, struct state_name state)
{
    struct majority leading = {0};
    uint32_t lead = 0;
    EACH (node, coord, nodes) {
        EACH (worker, node->report, workers) {
            if (!node_is_member(node) || !names_equal(worker->check.state, state))
                continue;
            if (lead == 0)
                leading = (struct majority){node, worker};
            lead = worker->check.digest == leading.worker->check.digest ? lead + 1 : lead - 1;
        }
    }
    return leading;
}

static bool is_majority(const struct coord *coord, struct check check)
{
    int lead = 0;
    EACH (node, coord, nodes)
        EACH (worker, node->report, workers)
            if (node_is_member(node) && names_equal(worker->check.state, check.state))
                lead += worker->check.digest == check.digest ? 1 : -1;
    return lead > 0;
}

/* As in " in 'model', 'optimizer'". Empty if the states do not have the same parts. */
static struct error name_parts(const struct check *one, const struct check *other)
{
    struct error names = {""};
    for (uint32_t i = 0; one->parts_count == other->parts_count && i < one->parts_count; i++)
        if (one->parts[i].digest != other->parts[i].digest)
            error_set(&names, "%s%s '%s'", names.text, names.text[0] == '\0' ? " in" : ",",
                      one->parts[i].name);
    return names;
}

void drift_advance(struct coord *coord)
{
    struct state_name state = common_check(coord);
    struct majority most = state.plan == 0 ? (struct majority){0} : vote(coord, state);
    EACH (node, coord, nodes) {
        for (uint32_t i = 0;
             most.worker != NULL && node_is_member(node) && i < node->report->workers_count; i++) {
            const struct worker_report *worker = &node->report->workers[i];
            if (!names_equal(worker->check.state, state) ||
                worker->check.digest == most.worker->check.digest ||
                node->drifted[i] == worker->start)
                continue;
            struct error name;
            node->drifted[i] = worker->start;
            error_set(&name, "%s.%u", node->name, i);
            bool outvoted = is_majority(coord, most.worker->check);
            coord_event(coord, EVENT_REPLICA_DRIFT, outvoted ? node->name : NULL,
                        outvoted ? name.text : NULL,
                        "after %" PRIu64
                        " steps the state of %s differs from that of %s.%td%s%s%s; change the "
                        "state in the same way on every worker, and check their hardware",
                        state.step, name.text, most.node->name,
                        most.worker - most.node->report->workers,
                        outvoted ? " and most others" : "",
                        name_parts(&worker->check, &most.worker->check).text,
                        outvoted ? "" : ", and no majority says which is right");
        }
    }
}
