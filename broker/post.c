#include "broker/post.h"

#include <stdlib.h>
#include <utlist.h>

#include "common/must.h"

#define PIECE_SIZE (1 * MIB)
#define MOST_UNCONFIRMED (16 * MIB)
#define OWN_BYTES_PER_TURN (4 * MIB)

enum {
    /* Most receipts ride along with a letter before this. */
    RECEIPT_MS = 50,
    /* If each loss in a burst had the burst sent again, the repeats would multiply. */
    REPEAT_MS = 10,
};

struct posted {
    struct letter letter;
    struct arena *arena;
    struct span data; /* Holds a reference. */
    bool ends_parcel;
    struct posted *prev, *next;
};

void post_add_box(struct post *post, uint64_t peer)
{
    *APPEND(post, boxes) = (struct mailbox){.peer = peer, .receipt_at_ms = NEVER};
}

static void discard(struct posted *posted)
{
    arena_free(posted->arena);
    span_drop(&posted->data);
    free(posted);
}

static void discard_all(struct posted *list)
{
    struct posted *posted;
    struct posted *following;
    DL_FOREACH_SAFE (list, posted, following)
        discard(posted);
}

void post_clear(struct post *post)
{
    EACH (box, post, boxes) {
        discard_all(box->parcels);
        discard_all(box->letters);
    }
    free(post->boxes);
    *post = (struct post){0};
}

static struct posted *wrap(struct letter letter, struct span data)
{
    struct posted *posted = must_alloc(1, sizeof *posted);
    *posted = (struct posted){letter, must(arena_new()), span_ref(data)};
    if (!schema_own(&letter_schema, &posted->letter, posted->arena))
        out_of_memory();
    return posted;
}

static void enqueue(struct mailbox *box, struct posted *posted)
{
    posted->letter.number = ++box->numbered;
    DL_APPEND(box->letters, posted);
    box->letters_count++;
    box->bytes += posted->data.size;
    if (box->unsent == NULL)
        box->unsent = posted;
}

static struct posted *dequeue(struct mailbox *box)
{
    struct posted *first = box->letters;
    if (box->unsent == first)
        box->unsent = first->next;
    DL_DELETE(box->letters, first);
    box->letters_count--;
    box->bytes -= first->data.size;
    return first;
}

void post_send(struct post *post, uint32_t box, struct letter letter)
{
    enqueue(&post->boxes[box], wrap(letter, (struct span){0}));
}

void post_ship(struct post *post, uint32_t box, struct letter label, struct span data)
{
    struct posted *parcel = wrap(label, data);
    parcel->ends_parcel = true;
    DL_APPEND(post->boxes[box].parcels, parcel);
}

void post_recall(struct post *post, uint64_t team)
{
    struct posted *parcel;
    struct posted *following;
    EACH (box, post, boxes) {
        DL_FOREACH_SAFE (box->parcels, parcel, following) {
            if (parcel->letter.team != team)
                continue;
            DL_DELETE(box->parcels, parcel);
            discard(parcel);
        }
    }
}

static void cut_piece(struct mailbox *box)
{
    struct posted *parcel = box->parcels;
    if (parcel->data.size <= PIECE_SIZE) {
        DL_DELETE(box->parcels, parcel);
        enqueue(box, parcel);
        return;
    }
    enqueue(box, wrap(parcel->letter, span_slice(parcel->data, 0, PIECE_SIZE)));
    parcel->letter.offset += PIECE_SIZE;
    parcel->data = span_slice(parcel->data, PIECE_SIZE, parcel->data.size - PIECE_SIZE);
}

static void confirm(const struct post *post, struct posted *posted)
{
    if (posted->ends_parcel)
        post->addressee.confirm(post->addressee.context, &posted->letter);
    discard(posted);
}

static struct mailbox *find_box(const struct post *post, uint64_t peer)
{
    EACH (box, post, boxes)
        if (box->peer == peer)
            return box;
    return NULL;
}

void post_receive(struct post *post, const struct message *message, uint64_t now_ms)
{
    const struct letter *letter = &message->letter;
    struct mailbox *box = find_box(post, message->envelope.sender);
    if (box == NULL)
        return;
    while (box->letters != NULL && box->letters->letter.number <= letter->taken)
        confirm(post, dequeue(box));
    /* After a gap, the link has the sender start again from the first that we lack. */
    if (letter->number != box->taken + 1)
        return;
    box->taken++;
    bool awaited = letter->kind == LETTER_DATA || letter->kind == LETTER_SENT ||
                   message->data.size == PIECE_SIZE;
    box->receipt_at_ms = min_u64(box->receipt_at_ms, awaited ? now_ms : now_ms + RECEIPT_MS);
    post->addressee.take(post->addressee.context, (uint32_t)(box - post->boxes), letter,
                         message->data);
}

void post_rewind(struct post *post, uint64_t peer)
{
    struct mailbox *box = find_box(post, peer);
    if (box == NULL)
        return;
    box->lost = true;
    if (box->taken > 0)
        box->receipt_at_ms = 0;
}

/* False if there was nothing. */
static bool hand_over(struct post *post, struct mailbox *box)
{
    bool any = false;
    for (uint64_t bytes = 0;; any = true) {
        if (box->letters == NULL && box->parcels != NULL && bytes < OWN_BYTES_PER_TURN)
            cut_piece(box);
        if (box->letters == NULL)
            return any;
        struct posted *posted = dequeue(box);
        bytes += posted->data.size;
        post->addressee.take(post->addressee.context, (uint32_t)(box - post->boxes),
                             &posted->letter, posted->data);
        confirm(post, posted);
    }
}

static void transmit(const struct post *post, struct mailbox *box, struct link *link,
                     struct letter letter, struct span data)
{
    letter.world = post->world;
    letter.taken = box->taken;
    box->receipt_at_ms = NEVER;
    links_send(post->links, link, &(struct message){MSG_LETTER, .letter = letter, .data = data});
}

static void empty_box(const struct post *post, struct mailbox *box, struct link *link,
                      uint64_t now_ms)
{
    if (box->lost && now_ms >= box->repeat_at_ms) {
        box->unsent = box->letters;
        box->lost = false;
        box->repeat_at_ms = now_ms + REPEAT_MS;
    }
    for (;;) {
        if (box->unsent == NULL && box->parcels != NULL && link_has_room(link) &&
            box->bytes < MOST_UNCONFIRMED)
            cut_piece(box);
        const struct posted *next = box->unsent;
        if (next == NULL || (next->data.size > 0 && !link_has_room(link)))
            break;
        transmit(post, box, link, next->letter, next->data);
        box->unsent = next->next;
    }
    if (now_ms >= box->receipt_at_ms)
        transmit(post, box, link, (struct letter){.kind = LETTER_RECEIPT}, (struct span){0});
}

uint64_t post_advance(struct post *post, uint64_t now_ms)
{
    struct mailbox *own = find_box(post, post->links->self.sender);
    uint64_t wake_at_ms = own != NULL && hand_over(post, own) ? now_ms : NEVER;
    EACH (box, post, boxes) {
        struct link *link = links_find(post->links, box->peer);
        if (link == NULL)
            continue;
        empty_box(post, box, link, now_ms);
        wake_at_ms = min_u64(wake_at_ms, box->receipt_at_ms);
        wake_at_ms = min_u64(wake_at_ms, box->lost ? box->repeat_at_ms : NEVER);
    }
    return wake_at_ms;
}
