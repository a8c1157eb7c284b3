#include "broker/sync/nccl_upload.h"

#include "broker/replica/replica.h"
#include "broker/sync/nccl_comm.h"

/* A smaller result is uploaded whole in less time than the two more round trips take. */
#define LEAST_UPLOAD (4 * MIB)

/* A late rank must soon be late alone, or the coordinator would blame its peers too. */
enum { LONGEST_UPLOAD_MS = 1000, PATIENCE_PARTS = 4 };

static bool all_await(const struct broker *broker, struct result result)
{
    const struct nccl_comm *nccl_comm = &broker->nccl_comm;
    EACH (worker, broker, workers) {
        const struct session *session = &worker->session;
        if (nccl_comm_has(nccl_comm, worker) &&
            !versions_equal(session->replica.holds, result.parent))
            return false;
    }
    return versions_equal(nccl_comm->copied, result.version);
}

void nccl_upload_begin(struct broker *broker, struct result result, struct span data)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    uint64_t least = broker->config.least_upload != 0 ? broker->config.least_upload : LEAST_UPLOAD;
    if (nccl_comm->size < 2 || data.size < least || !all_await(broker, result))
        return;
    nccl_comm->uploading = result.version;
    nccl_comm->since_ms = broker->now_ms;
    EACH (worker, broker, workers) {
        if (!nccl_comm_has(nccl_comm, worker))
            continue;
        worker->session.sync.nccl_rank.has_part = false;
        broker_tell(broker, worker, CHANNEL_JOB,
                    &(struct message){MSG_UPLOAD, .upload = {nccl_comm->number}, .data = data});
    }
    broker_wake_now(broker);
}

bool nccl_upload_holds_back(const struct broker *broker, const struct worker *worker)
{
    return broker->nccl_comm.uploading.plan != 0 && nccl_comm_has(&broker->nccl_comm, worker);
}

bool nccl_upload_is_ready(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    bool is_ready = true;
    /* A rank that is taking a snapshot would keep the others waiting in NCCL. */
    EACH (worker, broker, workers)
        if (nccl_comm_has(nccl_comm, worker))
            is_ready &=
                worker->session.sync.nccl_rank.has_part && worker->session.saves.snapshots == 0;
    uint64_t limit_ms =
        min_u64(LONGEST_UPLOAD_MS, broker->last_reply->patience_ms / PATIENCE_PARTS);
    if (!is_ready && broker_is_due(broker, nccl_comm->since_ms + limit_ms))
        nccl_comm->uploading = (struct state_version){0};
    return is_ready;
}

void nccl_upload_end(struct broker *broker)
{
    struct nccl_comm *nccl_comm = &broker->nccl_comm;
    EACH (worker, broker, workers)
        if (nccl_comm_has(nccl_comm, worker))
            replica_on_upload(worker, nccl_comm->uploading);
    nccl_comm->uploading = (struct state_version){0};
}
