#include "common/net/inflow.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

static uint64_t cookie_of(int fd)
{
    uint64_t cookie = 0;
    getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){sizeof cookie});
    return cookie;
}

void inflow_follow(struct inflow *inflow, int fd)
{
    *inflow = (struct inflow){fd, cookie_of(fd)};
}

bool inflow_has_moved(struct inflow *inflow)
{
    struct tcp_info info = {0};
    if (inflow->cookie == 0)
        return false;
    getsockopt(inflow->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    if (cookie_of(inflow->fd) != inflow->cookie) {
        *inflow = (struct inflow){0};
        return false;
    }
    bool moved = inflow->received != 0 && info.tcpi_bytes_received > inflow->received;
    inflow->received = info.tcpi_bytes_received;
    return moved;
}
