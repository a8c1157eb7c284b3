/* storage.h: the client of the node's checkpoint services, which are the processes that touch the
 * disks. It starts them, sends them requests, and replaces one that dies or hangs. */
#ifndef PACE_BROKER_CHECKPOINT_STORAGE_H
#define PACE_BROKER_CHECKPOINT_STORAGE_H

#include "broker/context.h"

static inline bool storage_is_running(const struct storage *storage)
{
    return storage->pid != 0 && !storage->dying;
}

/* Shares that wait in memory to be written or committed. One share is always allowed, however
 * large. */
struct backlog {
    uint32_t count;
    uint64_t bytes;
};

static inline bool backlog_is_full(struct backlog backlog)
{
    return backlog.count >= 64 || backlog.bytes >= 64 * MIB;
}

const struct inventory *storage_inventory(const struct storage *storage);

/* Returns a usable copy of the share, or NULL. Sets `*flawed`, unless that is NULL, if there is an
 * unusable one. */
const struct stored_copy *storage_copy(const struct storage *storage, struct share_id id,
                                       bool *flawed);

/* Reports a problem, and pauses writing. `with` is the kind of request whose success would show
 * that the problem is over. */
void storage_fail(struct broker *broker, struct storage *storage, enum message_type with,
                  const char *problem);

/* Clears the problem if a successful request of kind `with` shows that it is over. */
void storage_recover(struct broker *broker, struct storage *storage, enum message_type with);

/* Sends a request to a service that is running. `bytes` extends the request's deadline. */
void storage_ask(struct broker *broker, struct storage *storage, const struct message *message,
                 uint64_t bytes);

bool storage_may_write(struct broker *broker, const struct storage *storage);
bool storage_is_writing(const struct storage *storage, struct share_id id);
void storage_write(struct broker *broker, struct storage *storage, struct share_id id,
                   struct span data);
struct backlog storage_backlog(const struct storage *storage);

/* For a task whose share its source has uploaded. */
void storage_adopt(struct broker *broker, struct storage *storage, const struct copy_task *task);

/* Whether the plan loads this share, and this node can get it from the bucket itself. After a
 * failure it asks the writer instead, whose own reading tells the coordinator of any damage. */
bool storage_can_download(const struct broker *broker, struct share_id id);

/* Forwards the coordinator's WRITE_MANIFEST or ASK_MANIFEST. */
void storage_pass_on(struct broker *broker, const struct message *message);

void storage_on_event(struct broker *broker, const struct broker_event *event);

void storage_advance(struct broker *broker, struct storage *storage);
void storages_init(struct broker *broker);
void storages_discount_absence(struct broker *broker, uint64_t absence_ms);
void storages_clear(struct broker *broker);

/* The digest of the frozen tensors that its newest checkpoint has an intact file of, or 0. */
uint64_t storage_has_frozen(const struct broker *broker, const struct storage *storage);

/* False for a share that leaves out frozen tensors which the storage lacks. */
bool storage_can_take(const struct broker *broker, const struct storage *storage,
                      struct span share);

#endif
