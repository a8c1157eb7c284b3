#include "broker/io/parent.h"

#include <sys/socket.h>

bool parent_take_order(struct node_order *order, bool waits)
{
    struct node_order next;
    bool has_come = false;
    while (recv(PARENT_FD, &next, sizeof next, waits && !has_come ? 0 : MSG_DONTWAIT) ==
           sizeof next) {
        *order = next;
        has_come = true;
    }
    return has_come;
}

void parent_tell(const struct coord_contact *contact)
{
    send(PARENT_FD, contact, sizeof *contact, MSG_DONTWAIT | MSG_NOSIGNAL);
}
