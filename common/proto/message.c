#include "common/proto/message.h"

#include <stdlib.h>
#include <utlist.h>

static const char *const channel_role_names[] = {"job", "group", NULL};
static const char *const ending_names[] = {"complete", "without state", "failed", "refused", NULL};
static const char *const blob_kind_names[] = {"result", "state", "share", "object", NULL};
static const char *const fragment_status_names[] = {"data", "later", "gone", NULL};
static const char *const output_kind_names[] = {"log", "check-up", "stack", NULL};

/* Every version of the protocol starts a message with this. */
struct preamble {
    uint32_t version, type;
};

#define SELF struct preamble
SCHEMA(preamble, PLAIN(version), PLAIN(type));
#undef SELF
#define SELF struct envelope
_Static_assert(DATA_CONNECTIONS == 8, "the schema lists each of `seen`");
SCHEMA(envelope, HEX(job_id), HEX(sender), PLAIN(plan), PLAIN(connection), PLAIN(sent),
       PLAIN(seen[0]), PLAIN(seen[1]), PLAIN(seen[2]), PLAIN(seen[3]), PLAIN(seen[4]),
       PLAIN(seen[5]), PLAIN(seen[6]), PLAIN(seen[7]), PLAIN(losses), PLAIN(at_us), PLAIN(lag_us),
       PLAIN(echo_us), PLAIN(hears), HEX(to), HEX(term), PLAIN(has_coord));
#undef SELF
#define SELF struct hello
SCHEMA(hello, HEX(token), ENUM(role, channel_role_names), STRUCT(spec, spec), PLAIN(on_gpu),
       PLAIN(gpu), PLAIN(state_size), STRUCT(description, description), PLAIN(failure), HEX(frozen),
       PLAIN(asks_first_start), PLAIN(must_finish));
#undef SELF
#define SELF struct applicant
SCHEMA(applicant, STRUCT(spec, spec), STRUCT(description, description));
#undef SELF
#define SELF struct acceptance
SCHEMA(acceptance, HEX(digest), HEX(coordinator));
#undef SELF
#define SELF struct assign
SCHEMA(assign, STRUCT(state, state_version), PLAIN(plan), STRUCT(slots, range), PLAIN(exact),
       PLAIN(leader), PLAIN(shares), PLAIN(stopping), PLAIN(nccl_comm), PLAIN(early_size),
       PLAIN(donates), PLAIN(accepts_changes), STRUCT(passes, passes), PLAIN(thawed),
       PLAIN(save_is_near), PLAIN(nccl_bf16), PLAIN(asks), PLAIN(ends_job));
#undef SELF
#define SELF struct stop
SCHEMA(stop, PLAIN(at), PLAIN(final));
#undef SELF
#define SELF struct contribute
SCHEMA(contribute, STRUCT(state, state_version), PLAIN(plan), STRUCT(slots, range),
       PLAIN(nccl_comm), PLAIN(early_send));
#undef SELF
#define SELF struct byte_range
SCHEMA(byte_range, PLAIN(offset), PLAIN(size));
#undef SELF
#define SELF struct early_send
SCHEMA(early_send, STRUCT(of, contribute), LIST(ranges, byte_range));
#undef SELF
#define SELF struct result
SCHEMA(result, STRUCT(version, state_version), STRUCT(parent, state_version), PLAIN(on_gpu),
       PLAIN(is_local), PLAIN(asks), PLAIN(is_overlapped));
#undef SELF
#define SELF struct load
SCHEMA(load, STRUCT(version, state_version), PLAIN(share), PLAIN(shares));
#undef SELF
#define SELF struct leave
SCHEMA(leave, PLAIN(away));
#undef SELF
#define SELF struct length
SCHEMA(length, PLAIN(steps));
#undef SELF
#define SELF struct retire
SCHEMA(retire, PLAIN(for_good));
#undef SELF
#define SELF struct secure
SCHEMA(secure, PLAIN(serial), PLAIN(worker), PLAIN(must_save), STRUCT(check, check_order),
       STRUCT(share, share_id), PLAIN(withhold), PLAIN(leader));
#undef SELF
#define SELF struct no_snapshot
SCHEMA(no_snapshot, STRUCT(id, share_id), PLAIN(problem), PLAIN(for_joiner));
#undef SELF
#define SELF struct running_job
SCHEMA(running_job, STRUCT(plan, plan), STRUCT(spec, spec), STRUCT(keep, keep), PLAIN(threads),
       PLAIN(resumed_from), PLAIN(has_begun), STRUCT(description, description),
       STRUCT(origin, origin));
#undef SELF
#define SELF struct not_finite
SCHEMA(not_finite, STRUCT(where, position), PLAIN(segment), PLAIN(count), PLAIN(is_overflow));
#undef SELF
#define SELF struct end
SCHEMA(end, ENUM(ending, ending_names), PLAIN(leader), PLAIN(reason), PLAIN(finished));
#undef SELF
#define SELF struct chunk
SCHEMA(chunk, HEX(comm), PLAIN(sequence), PLAIN(low_watermark), HEX(shape), PLAIN(index),
       STRUCT(slots, range), PLAIN(attempt), PLAIN(of_group), ENUM(wire, wire_type_names));
#undef SELF
#define SELF struct fetch
SCHEMA(fetch, PLAIN(ticket), ENUM(kind, blob_kind_names), STRUCT(share, share_id), PLAIN(offset),
       PLAIN(attempt), PLAIN(done), HEX(has_frozen), PLAIN(object));
#undef SELF
#define SELF struct share_order
SCHEMA(share_order, STRUCT(id, share_id), HEX(has_frozen));
#undef SELF
#define SELF struct watermark
SCHEMA(watermark, HEX(comm), PLAIN(low_watermark));
#undef SELF
#define SELF struct fragment
SCHEMA(fragment, PLAIN(ticket), ENUM(status, fragment_status_names), STRUCT(version, state_version),
       STRUCT(parent, state_version), PLAIN(data_size), PLAIN(rows_size), PLAIN(offset),
       PLAIN(attempt), PLAIN(problem));
#undef SELF
#define SELF struct store_reply
SCHEMA(store_reply, PLAIN(error), PLAIN(sees_others), STRUCT(file, share_file));
#undef SELF
#define SELF struct stat_check
SCHEMA(stat_check, HEX(verification), PLAIN(is_awaited));
#undef SELF
#define SELF struct ask_manifest
SCHEMA(ask_manifest, ENUM(storage, storage_kind_names), STRUCT(id, save_id));
#undef SELF
#define SELF struct ask_save
SCHEMA(ask_save, PLAIN(step));
#undef SELF
#define SELF struct ask_catalog
SCHEMA(ask_catalog, HEX(verification), STRUCT(pin, save_id), PLAIN(pin_newest));
#undef SELF
#define SELF struct ask_events
SCHEMA(ask_events, PLAIN(after));
#undef SELF
#define SELF struct events
SCHEMA(events, LIST(events, event));
#undef SELF
#define SELF struct output
SCHEMA(output, HEX(client), PLAIN(name), PLAIN(text), PLAIN(error), ENUM(kind, output_kind_names),
       PLAIN(pending));
#undef SELF
#define SELF struct peer_info
SCHEMA(peer_info, PLAIN(name), PLAIN(address), HEX(token));
#undef SELF
#define SELF struct cluster_info
SCHEMA(cluster_info, PLAIN(version), PLAIN(listens_on), PLAIN(plain_bulk), LIST(nodes, peer_info),
       PLAIN(nodes_down), PLAIN(has_local_steps));
#undef SELF
#define SELF struct words
SCHEMA(words, PLAIN(text));
#undef SELF
#define SELF struct empty
SCHEMA(empty, PLAIN(unused));
#undef SELF

#define MESSAGE_SCHEMA(type, member, body) &body##_schema,
static const struct schema *const body_schemas[MSG_COUNT] = {MESSAGES(MESSAGE_SCHEMA)};

/* All members of the union start at one address. */
#define BODY(message) (&(message)->heartbeat)

bool message_encode(const struct message *message, struct bytes *out)
{
    struct preamble preamble = {WIRE_VERSION, message->type};
    return codec_write(&preamble_schema, &preamble, out) &&
           codec_write(&envelope_schema, &message->envelope, out) &&
           codec_write(body_schemas[message->type], BODY(message), out);
}

static bool read_message(const uint8_t *data, size_t size, struct message *message,
                         struct error *error)
{
    struct preamble preamble;
    size_t at = 0;
    if (size > MAX_MESSAGE)
        return FAIL(error, "a message of %zu bytes is over the limit", size);
    if (!codec_read(&preamble_schema, data, size, &at, &preamble, NULL, error))
        return false;
    if (preamble.version != WIRE_VERSION)
        return FAIL(error,
                    "the other side speaks protocol version %u, and this side version %d; use one "
                    "version of Paceline for the whole job",
                    preamble.version, WIRE_VERSION);
    if (preamble.type >= MSG_COUNT)
        return FAIL(error, "a message has the unknown type %u", preamble.type);
    message->type = preamble.type;
    return codec_read(&envelope_schema, data, size, &at, &message->envelope, NULL, error) &&
           (message->envelope.connection < LINK_CONNECTIONS ||
            FAIL(error, "a message names a connection that no link has")) &&
           codec_read(body_schemas[message->type], data, size, &at, BODY(message), message->arena,
                      error) &&
           (at == size || FAIL(error, "a message has bytes after its end"));
}

struct message *message_decode(const uint8_t *data, size_t size, struct error *error)
{
    struct message *message = calloc(1, sizeof *message);
    if (message == NULL || (message->arena = arena_new()) == NULL) {
        error_set(error, "out of memory while reading a message");
        free(message);
        return NULL;
    }
    message->references = 1;
    if (read_message(data, size, message, error))
        return message;
    message_unref(message);
    return NULL;
}

bool message_has_other_version(const uint8_t *data, size_t size)
{
    struct preamble preamble;
    struct error error;
    size_t at = 0;
    return codec_read(&preamble_schema, data, size, &at, &preamble, NULL, &error) &&
           preamble.version != WIRE_VERSION;
}

struct message *message_ref(struct message *message)
{
    if (message != NULL)
        message->references++;
    return message;
}

void message_unref(struct message *message)
{
    if (message == NULL || --message->references > 0)
        return;
    span_drop(&message->data);
    span_drop(&message->rows);
    arena_free(message->arena);
    free(message);
}

void messages_clear(struct message **list)
{
    while (*list != NULL) {
        struct message *first = *list;
        DL_DELETE(*list, first);
        message_unref(first);
    }
}
