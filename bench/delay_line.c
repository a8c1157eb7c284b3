/* A long link between two network devices that this makes, for kernels without netem.
 *
 *     delay-line DEVICE DEVICE ONE_WAY_MS BITS_PER_SECOND BITS_PER_SECOND_OF_A_FLOW
 *
 * Each direction has a queue for the link, and one for each TCP flow before it. A full queue drops.
 * Packets stay as large as the kernel makes them, so that this needs little of a core. */
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>
#include <utlist.h>

#define QUEUE_SECONDS 0.05
/* Ethernet, IP and TCP put their headers on each 1,448 bytes. */
#define FRAMING (1514.0 / 1448)

enum {
    LARGEST = 1 << 17,
    PORTS_AT = sizeof(struct virtio_net_hdr) + 20,
    PORT_SUMS = 1 << 17,
    BURST = 64
};

struct packet {
    double due;
    size_t size;
    struct packet *prev, *next;
    uint8_t bytes[];
};

struct direction {
    int from, to;
    struct packet *held, *flying; /* By their flows' limits, and then by the link. */
    double link_free_at, flow_free_at[PORT_SUMS];
};

static double delay, link_rate, flow_rate;

static double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static int open_device(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) != 0 ||
        ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0) {
        perror("cannot make a TUN device");
        exit(1);
    }
    return fd;
}

/* Puts the packet's time at the queue's end. Returns 0 if the queue is full. */
static int pass_queue(struct packet *packet, double *free_at, double rate)
{
    double start = *free_at > packet->due ? *free_at : packet->due;
    if (start > packet->due + QUEUE_SECONDS)
        return 0;
    *free_at = packet->due = start + 8 * FRAMING * (double)packet->size / rate;
    return 1;
}

static int by_due(const struct packet *a, const struct packet *b)
{
    return a->due < b->due ? -1 : 1;
}

static void take_packets(struct direction *direction, double now)
{
    static uint8_t bytes[LARGEST];
    ssize_t size;
    for (int i = 0; i < BURST && (size = read(direction->from, bytes, sizeof bytes)) > 0; i++) {
        struct packet *packet = malloc(sizeof *packet + (size_t)size);
        uint16_t ports[2];
        if (packet == NULL)
            abort();
        *packet = (struct packet){now, (size_t)size};
        memcpy(packet->bytes, bytes, packet->size);
        memcpy(ports, bytes + PORTS_AT, sizeof ports);
        if (flow_rate >= link_rate ||
            pass_queue(packet, &direction->flow_free_at[ports[0] + ports[1]], flow_rate))
            DL_INSERT_INORDER(direction->held, packet, by_due);
        else
            free(packet);
    }
}

/* Returns when the next packet is due. */
static double move_packets(struct direction *direction, double now)
{
    struct packet *packet;
    while ((packet = direction->held) != NULL && packet->due <= now) {
        DL_DELETE(direction->held, packet);
        if (pass_queue(packet, &direction->link_free_at, link_rate))
            DL_APPEND(direction->flying, packet);
        else
            free(packet);
    }
    double next = packet == NULL ? now + 0.5 : packet->due;
    while ((packet = direction->flying) != NULL && packet->due + delay <= now) {
        DL_DELETE(direction->flying, packet);
        /* A device that is down loses it. */
        (void)!write(direction->to, packet->bytes, packet->size);
        free(packet);
    }
    return packet != NULL && packet->due + delay < next ? packet->due + delay : next;
}

int main(int argc, char **argv)
{
    static struct direction directions[2];
    if (argc != 6)
        return 2;
    directions[0].from = directions[1].to = open_device(argv[1]);
    directions[1].from = directions[0].to = open_device(argv[2]);
    delay = strtod(argv[3], NULL) / 1000;
    link_rate = strtod(argv[4], NULL);
    flow_rate = strtod(argv[5], NULL);
    puts("ready");
    fflush(stdout);
    for (;;) {
        struct pollfd items[] = {{directions[0].from, POLLIN}, {directions[1].from, POLLIN}};
        double now = now_seconds();
        double wait = 0.5;
        for (int i = 0; i < 2; i++) {
            take_packets(&directions[i], now);
            double next = move_packets(&directions[i], now) - now;
            wait = next < wait ? next : wait;
        }
        ppoll(items, 2, &(struct timespec){0, (long)(wait * 1e9)}, NULL);
    }
}
