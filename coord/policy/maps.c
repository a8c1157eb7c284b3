#include "coord/policy/maps.h"

#include <stdlib.h>
#include <utlist.h>

#include "common/util/assert.h"
#include "common/util/xalloc.h"
#include "coord/job/record.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/policy/stragglers.h"

#define MAX_KEPT_BYTES (64 * MIB)

enum {
    MAX_KEPT = 1024,
    MAX_OPEN = 64,
    /* A call is late after this many times the longest so far. */
    CALL_PACES = 4,
    /* With no call to compare it to, a call is late after this many times the patience. It may be
     * long work that should not run twice at once. */
    FIRST_CALL_LENIENCE = 60,
    MOST_DOUBLINGS = 20,
};

struct caller {
    uint64_t incarnation;
    struct map_asker asker;
};

struct lease {
    struct caller holder;
    uint32_t index, overruns;
    uint64_t since_ms;
};

struct open_map {
    struct map_key key;
    struct map_value *values; /* Their bytes are NULL until they are here. */
    uint32_t values_count;
    uint32_t finished;
    uint32_t unlent; /* The first call that has never been lent. */
    uint64_t bytes, longest_ms;
    bool on_leader;
    uint64_t held_since_ms; /* Since when the first call has been held for the leader, or 0. */
    struct lease *leases;
    uint32_t leases_count;
    struct caller *waiters;
    uint32_t waiters_count;
    bool complete; /* It has all values, and they are durable with `revision` of the record. */
    uint64_t revision;
    struct open_map *prev, *next;
};

static void close_map(struct maps *maps, struct open_map *map)
{
    DL_DELETE(maps->open, map);
    EACH (value, map, values)
        free((void *)value->bytes);
    free(map->values);
    free(map->leases);
    free(map->waiters);
    free(map);
}

void maps_clear(struct maps *maps)
{
    while (maps->open != NULL)
        close_map(maps, maps->open);
    messages_clear(&maps->kept);
}

static uint64_t size_of(const struct mapped *mapped)
{
    uint64_t size = 0;
    EACH (value, mapped, values)
        size += sizeof *value + value->bytes_count;
    return size;
}

static struct message *copy_of(const struct mapped *mapped)
{
    struct bytes bytes = {0};
    struct error error;
    if (!message_encode(&(struct message){MSG_MAPPED, .mapped = *mapped}, &bytes))
        out_of_memory();
    struct message *copy = or_abort(message_decode(bytes.data, bytes.size, &error));
    free(bytes.data);
    return copy;
}

static void keep(struct maps *maps, const struct mapped *mapped)
{
    struct message *message = copy_of(mapped);
    DL_APPEND(maps->kept, message);
    maps->kept_count++;
    maps->kept_bytes += size_of(mapped);
}

static void store(struct coord *coord, struct mapped mapped)
{
    mapped.id = coord->job.record.first_map + coord->maps.kept_count;
    context_send(coord, TO_DATABASE, 0, (struct message){MSG_MAPPED, .mapped = mapped});
    keep(&coord->maps, &mapped);
}

/* Evicts the oldest maps. Every joiner needs those from before the loop, so they are stored again
 * at the back of the queue, at most once each. */
static void forget_oldest(struct coord *coord)
{
    struct maps *maps = &coord->maps;
    for (uint32_t turns = maps->kept_count;
         maps->kept != NULL &&
         (maps->kept_count > MAX_KEPT || maps->kept_bytes > MAX_KEPT_BYTES);) {
        struct message *oldest = maps->kept;
        ASSERT(maps->kept_count > 0 && maps->kept_bytes >= size_of(&oldest->mapped));
        record_drop_oldest_map(coord);
        maps->kept_count--;
        maps->kept_bytes -= size_of(&oldest->mapped);
        DL_DELETE(maps->kept, oldest);
        if (oldest->mapped.key.state.plan == 0 && turns > 1) {
            turns--;
            store(coord, oldest->mapped);
        } else {
            record_note_evicted_map(coord, oldest->mapped.key);
        }
        message_unref(oldest);
    }
}

void maps_restore(struct coord *coord, const struct message *stored, bool forget)
{
    const struct message *message;
    uint64_t count = 0;
    DL_FOREACH (stored, message) {
        count++;
        if (!forget)
            keep(&coord->maps, &message->mapped);
    }
    if (forget)
        record_forget_maps(coord, count);
}

static void answer(struct coord *coord, struct caller caller, struct map_answer reply)
{
    reply.asker = caller.asker;
    context_send(coord, TO_NODE, caller.incarnation,
                 (struct message){MSG_MAP_ANSWER, .map_answer = reply});
}

static bool same_worker(struct caller a, struct caller b)
{
    return a.incarnation == b.incarnation && a.asker.worker == b.asker.worker &&
           a.asker.start == b.asker.start;
}

static const struct mapped *find_kept(const struct maps *maps, struct map_key key)
{
    const struct message *message;
    DL_FOREACH (maps->kept, message)
        if (map_keys_compare(message->mapped.key, key) == 0)
            return &message->mapped;
    return NULL;
}

static struct open_map *find_open(const struct maps *maps, struct map_key key)
{
    struct open_map *map;
    DL_FOREACH (maps->open, map)
        if (map_keys_compare(map->key, key) == 0)
            return map;
    return NULL;
}

/* If too many are open, the oldest is dropped. It was on a state that is no longer valid, or else
 * its next caller begins it again. */
static struct open_map *open_map(struct maps *maps, const struct map_ask *ask)
{
    struct open_map *map;
    struct open_map *oldest = NULL;
    unsigned count = 0;
    DL_FOREACH (maps->open, map)
        if (!map->complete && count++ == 0)
            oldest = map;
    if (oldest != NULL && count >= MAX_OPEN)
        close_map(maps, oldest);
    map = xcalloc(1, sizeof *map);
    *map = (struct open_map){ask->key, xcalloc(ask->calls, sizeof *map->values), ask->calls,
                             .on_leader = ask->on_leader};
    /* The leader's call begins as a lease whose holder is lost. */
    if (map->on_leader)
        *APPEND(map, leases) = (struct lease){.index = map->unlent++};
    DL_APPEND(maps->open, map);
    return map;
}

/* Only the first value of a call counts. */
static void take_value(struct coord *coord, struct open_map *map, const struct map_ask *ask)
{
    if (ask->index >= map->values_count || map->values[ask->index].bytes != NULL)
        return;
    map->bytes += ask->value.bytes_count;
    if (map->bytes > MAX_MAP_BYTES)
        return;
    map->values[ask->index] = (struct map_value){
        xmemdup(ask->value.bytes, ask->value.bytes_count, 1), ask->value.bytes_count};
    EACH (lease, map, leases) {
        if (lease->index == ask->index) {
            map->longest_ms = max_u64(map->longest_ms, coord->now_ms - lease->since_ms);
            *lease = map->leases[--map->leases_count];
            break;
        }
    }
    ASSERT(!map->complete);
    if (++map->finished < map->values_count)
        return;
    store(coord, (struct mapped){0, map->key, map->values, map->values_count});
    forget_oldest(coord);
    map->complete = true;
    map->revision = record_revise(coord);
}

static bool is_lost(const struct coord *coord, const struct open_map *map, struct caller holder)
{
    const struct node *node = nodes_find(coord, holder.incarnation);
    if (node == NULL || !node_is_member(node))
        return true;
    if (holder.asker.worker >= node->heartbeat->workers_count)
        return false;
    const struct worker_heartbeat *worker = &node->heartbeat->workers[holder.asker.worker];
    return worker->start > holder.asker.start ||
           (worker->start == holder.asker.start &&
            (!worker->attached || (worker->liveness.away && map->key.place == MAP_IN_STEP)));
}

static bool is_overdue(const struct coord *coord, const struct open_map *map,
                       const struct lease *lease)
{
    uint64_t allowed_ms = max_u64(stragglers_patience_ms(coord), CALL_PACES * map->longest_ms);
    if (2 * map->finished < map->values_count)
        allowed_ms *= map->finished == 0 ? FIRST_CALL_LENIENCE : LENIENCE;
    return coord->now_ms - lease->since_ms > allowed_ms << min_u64(lease->overruns, MOST_DOUBLINGS);
}

/* Once the job has ended, plans no longer name the worker that was told that it leads. */
static bool find_leader(const struct coord *coord, struct caller *leader)
{
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            const struct plan_worker *planned = planned_current_worker(coord, node, i);
            *leader = (struct caller){node->incarnation, {i, worker->start}};
            if (worker->led || (planned != NULL && planned->leader))
                return true;
        }
    }
    return false;
}

/* In a step, a leader that is lost soon has a successor. After the end it has none, but a live one
 * may have long work of its own to do first. */
static bool is_held_for_leader(const struct coord *coord, struct open_map *map,
                               struct caller caller)
{
    struct caller leader;
    bool has_leader = find_leader(coord, &leader);
    bool is_there = has_leader && !is_lost(coord, map, leader);
    if ((has_leader && same_worker(leader, caller)) || (!is_there && map->key.place != MAP_IN_STEP))
        return false;
    uint64_t lenience = map->key.place == MAP_IN_STEP ? LENIENCE : FIRST_CALL_LENIENCE;
    if (map->held_since_ms == 0)
        map->held_since_ms = coord->now_ms;
    return coord->now_ms - map->held_since_ms <
           stragglers_patience_ms(coord) * (is_there ? lenience : 1);
}

static bool is_leaders(const struct open_map *map, const struct lease *lease)
{
    return map->on_leader && lease->index == 0;
}

/* Returns the caller's own lease if the answer was lost, or a new one, or one whose holder is lost
 * or late. Returns NULL if the caller must wait. */
static const struct lease *lend(struct coord *coord, struct open_map *map, struct caller caller)
{
    EACH (lease, map, leases)
        if (same_worker(lease->holder, caller))
            return lease;
    EACH (lease, map, leases) {
        if (is_leaders(map, lease) && is_lost(coord, map, lease->holder) &&
            !is_held_for_leader(coord, map, caller)) {
            map->held_since_ms = 0;
            *lease = (struct lease){caller, 0, lease->overruns, coord->now_ms};
            return lease;
        }
    }
    while (map->unlent < map->values_count && map->values[map->unlent].bytes != NULL)
        map->unlent++;
    if (map->unlent < map->values_count) {
        struct lease *lease = APPEND(map, leases);
        *lease = (struct lease){caller, map->unlent++, .since_ms = coord->now_ms};
        return lease;
    }
    EACH (lease, map, leases) {
        bool lost = is_lost(coord, map, lease->holder);
        if (lost ? !is_leaders(map, lease) : is_overdue(coord, map, lease)) {
            *lease = (struct lease){caller, lease->index, lease->overruns + !lost, coord->now_ms};
            return lease;
        }
    }
    return NULL;
}

static void keep_waiting(struct open_map *map, struct caller caller)
{
    EACH (waiter, map, waiters) {
        if (waiter->incarnation == caller.incarnation &&
            waiter->asker.worker == caller.asker.worker) {
            *waiter = caller;
            return;
        }
    }
    /* A caller beyond this bound finds out when it asks again. */
    if (map->waiters_count < MAX_SLOTS)
        *APPEND(map, waiters) = caller;
}

static bool is_forgotten(const struct coord *coord, struct map_key key)
{
    if (key.state.plan == 0)
        return false;
    /* A name may be new although other maps of its state and place have been evicted. */
    if (key.name != 0)
        key.ordinal = UINT32_MAX;
    return map_keys_compare(key, coord->job.record.last_evicted_map) <= 0;
}

static struct map_answer judge(struct coord *coord, struct caller caller, const struct map_ask *ask,
                               struct strbuf *refusal)
{
    struct open_map *map = find_open(&coord->maps, ask->key);
    const struct mapped *kept = map == NULL ? find_kept(&coord->maps, ask->key) : NULL;
    if (map == NULL && kept == NULL) {
        if (is_forgotten(coord, ask->key))
            return (struct map_answer){.verdict = MAP_FORGOTTEN};
        map = open_map(&coord->maps, ask);
    }
    uint32_t calls = kept != NULL ? kept->values_count : map->values_count;
    if (ask->calls != calls) {
        strbuf_set(refusal,
                   "this worker's map has %u calls, but another's has %u; begin the same maps at "
                   "the same points on every worker",
                   ask->calls, calls);
        return (struct map_answer){.verdict = MAP_REFUSED, .refusal = refusal->text};
    }
    if (kept != NULL)
        return (struct map_answer){.verdict = MAP_DONE, .done = *kept};
    if (ask->has_value)
        take_value(coord, map, ask);
    if (map->bytes > MAX_MAP_BYTES)
        return (struct map_answer){.verdict = MAP_REFUSED, .refusal = MAP_TOO_LARGE};
    const struct lease *lease = lend(coord, map, caller);
    if (lease != NULL)
        return (struct map_answer){.verdict = MAP_RUN, .index = lease->index};
    keep_waiting(map, caller);
    return (struct map_answer){.verdict = MAP_WAIT};
}

void maps_on_ask(struct coord *coord, const struct message *message)
{
    const struct map_ask *ask = &message->map_ask;
    struct caller caller = {message->envelope.sender, ask->asker};
    struct strbuf refusal;
    if (ask->calls > 0 && ask->calls <= MAX_MAP_CALLS &&
        nodes_find(coord, caller.incarnation) != NULL)
        answer(coord, caller, judge(coord, caller, ask, &refusal));
}

void maps_on_stored(struct coord *coord)
{
    struct open_map *map;
    struct open_map *following;
    DL_FOREACH_SAFE (coord->maps.open, map, following) {
        if (!map->complete || map->revision > coord->store.stored.revision)
            continue;
        EACH (waiter, map, waiters)
            answer(coord, *waiter,
                   (struct map_answer){
                       .verdict = MAP_DONE,
                       .done = {.values = map->values, .values_count = map->values_count}});
        close_map(&coord->maps, map);
    }
}

bool maps_explain_wait(const struct coord *coord, struct strbuf *reason)
{
    const struct open_map *map;
    struct caller leader;
    DL_FOREACH (coord->maps.open, map) {
        if (map->key.state.step == coord->job.head && map->held_since_ms != 0 && !map->complete &&
            find_leader(coord, &leader)) {
            strbuf_set(reason, "step %" PRIu64 " is waiting for the leader, %s.%u, to begin a map",
                       coord->job.head, nodes_find(coord, leader.incarnation)->name,
                       leader.asker.worker);
            return true;
        }
        EACH (lease, map, leases) {
            if (map->key.state.step != coord->job.head || is_lost(coord, map, lease->holder))
                continue;
            strbuf_set(reason,
                       "step %" PRIu64 " is waiting for a map: %s.%u is running call %u of %u",
                       coord->job.head, nodes_find(coord, lease->holder.incarnation)->name,
                       lease->holder.asker.worker, lease->index, map->values_count);
            return true;
        }
    }
    return false;
}
