/* storage.h: the checkpoint services: starting them, asking them, and noticing when they fail or
 * hang. */
#ifndef PACE_CHECKPOINT_STORAGE_H
#define PACE_CHECKPOINT_STORAGE_H

#include "broker/context.h"

static inline bool storage_is_running(const struct storage *storage)
{
    return storage->pid != 0 && !storage->dying;
}

/* So much of shares may wait in memory, or one share if that is more. */
struct backlog {
    uint32_t count;
    uint64_t bytes;
};

static inline bool backlog_is_full(struct backlog backlog)
{
    return backlog.count >= 64 || backlog.bytes >= 64 * MIB;
}

const struct inventory *storage_inventory(const struct storage *storage);

/* A usable copy, or NULL. Sets `*flawed`, unless it is NULL, if there is one that is not. */
const struct stored_copy *storage_copy(const struct storage *storage, struct share_id id,
                                       bool *flawed);

/* `with` is the kind of request whose success would show that the problem is over. */
void storage_fail(struct broker *broker, struct storage *storage, enum message_type with,
                  const char *problem);

void storage_recover(struct broker *broker, struct storage *storage, enum message_type with);

/* Only while it is running. */
void storage_ask(struct broker *broker, struct storage *storage, const struct message *message,
                 uint64_t bytes);

bool storage_may_write(struct broker *broker, const struct storage *storage);
bool storage_is_writing(const struct storage *storage, struct share_id id);
void storage_write(struct broker *broker, struct storage *storage, struct share_id id,
                   struct span data);
struct backlog storage_backlog(const struct storage *storage);
void storage_pass_on(struct broker *broker, const struct message *message); /* The coordinator's. */
void storage_on_event(struct broker *broker, const struct broker_event *event);

void storage_advance(struct broker *broker, struct storage *storage);
void storages_init(struct broker *broker);
void storages_discount_absence(struct broker *broker, uint64_t absence_ms);
void storages_clear(struct broker *broker);

#endif
