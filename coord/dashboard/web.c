#include "coord/dashboard/web.h"

#include <errno.h>
#include <limits.h>
#include <microhttpd.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/log.h"
#include "common/os/process.h"
#include "common/util/xalloc.h"
#include "coord/dashboard/page.h"
#include "coord/dashboard/prometheus.h"
#include "coord/dashboard/views.h"
#include "coord/database/database.h"

enum {
    /* Clients must not use up the coordinator's descriptors. Further ones wait in the kernel. */
    MAX_CONNECTIONS = 64,
    IDLE_SECONDS = 10,
    /* An answer is reused for this many times the CPU time that it took, which bounds the load. */
    REUSE = 300,
    LONGEST_REUSE_MS = 4000,
};

#define PLAIN_TYPE "text/plain; charset=utf-8"
#define JSON_TYPE "application/json"

enum route_id { ROUTE_PAGE, ROUTE_STATUS, ROUTE_HISTORY, ROUTE_METRICS, ROUTES };

struct web {
    struct MHD_Daemon *daemon;
    struct address asked, bound;
    const char *names; /* NULL unless given. */
    const char *dir;
    struct message *_Atomic fresh;
    _Atomic uint64_t shown_at_ms;
    /* The rest is the server thread's. */
    struct message *status;
    struct database *database;
    struct {
        struct MHD_Response *response;
        uint64_t until_ms;
    } kept[ROUTES];
};

static char *make_page(struct web *web, struct error *error)
{
    (void)web;
    (void)error;
    return xformat("%s", page_live());
}

static char *make_status(struct web *web, struct error *error)
{
    (void)error;
    return view_text(view_status(&web->status->status));
}

static char *make_metrics(struct web *web, struct error *error)
{
    (void)error;
    return prometheus_text(&web->status->status);
}

static char *make_history(struct web *web, struct error *error)
{
    struct history history;
    if (web->database == NULL &&
        (web->database = database_open_beside_writer(web->dir, error)) == NULL)
        return NULL;
    struct arena *arena = or_abort(arena_new());
    char *text = database_read_history(web->database, WHOLE_HISTORY, &history, arena, error)
                     ? view_text(view_history(&history))
                     : NULL;
    arena_free(arena);
    return text;
}

static const struct resource {
    const char *path, *type;
    char *(*make)(struct web *web, struct error *error); /* NULL on failure. */
} routes[ROUTES] = {
    [ROUTE_PAGE] = {"/", "text/html; charset=utf-8", make_page},
    [ROUTE_STATUS] = {"/status.json", JSON_TYPE, make_status},
    [ROUTE_HISTORY] = {"/history.json", JSON_TYPE, make_history},
    [ROUTE_METRICS] = {"/metrics", PROMETHEUS_TYPE, make_metrics},
};

/* Takes ownership of the text. */
static struct MHD_Response *make_response(char *text, const char *type)
{
    struct MHD_Response *response =
        or_abort(MHD_create_response_from_buffer(strlen(text), text, MHD_RESPMEM_MUST_FREE));
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    return response;
}

static enum MHD_Result answer_plainly(struct MHD_Connection *connection, unsigned code,
                                      const char *text)
{
    struct MHD_Response *response = make_response(xformat("%s\n", text), PLAIN_TYPE);
    enum MHD_Result result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

static uint64_t thread_time_us(void)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (uint64_t)used.tv_sec * 1000000 + (uint64_t)used.tv_nsec / 1000;
}

static enum MHD_Result answer_route(struct web *web, struct MHD_Connection *connection,
                                    enum route_id id)
{
    struct error error;
    if (clock_now_ms() >= web->kept[id].until_ms) {
        uint64_t began_us = thread_time_us();
        char *text = routes[id].make(web, &error);
        if (text == NULL)
            return answer_plainly(connection, MHD_HTTP_INTERNAL_SERVER_ERROR, error.text);
        if (web->kept[id].response != NULL)
            MHD_destroy_response(web->kept[id].response);
        web->kept[id].response = make_response(text, routes[id].type);
        web->kept[id].until_ms =
            clock_now_ms() +
            min_u64(LONGEST_REUSE_MS, REUSE * (thread_time_us() - began_us) / 1000);
    }
    return MHD_queue_response(connection, MHD_HTTP_OK, web->kept[id].response);
}

static bool is_listed(const char *name, const char *list)
{
    for (; *list != '\0'; list += strspn(list, ", ")) {
        size_t length = strcspn(list, ", ");
        if ((length == 1 && list[0] == '*') ||
            (length == strlen(name) && strncasecmp(list, name, length) == 0))
            return true;
        list += length;
    }
    return false;
}

/* Nobody can register these in the public DNS. */
static bool is_private(const char *name)
{
    static const char *const endings[] = {".internal", ".local", ".svc"};
    const char *ending = strrchr(name, '.');
    for (size_t i = 0; ending != NULL && i < COUNT_OF(endings); i++)
        if (strcasecmp(ending, endings[i]) == 0)
            return true;
    return ending == NULL;
}

/* Compares with `hostname` and `hostname --fqdn`. The caller's name is never looked up. */
static bool is_this_machine(const char *name)
{
    char own[HOST_NAME_MAX + 1] = "";
    struct addrinfo *found;
    gethostname(own, sizeof own - 1);
    if (strcasecmp(name, own) == 0)
        return true;
    if (strncasecmp(name, own, strlen(own)) != 0 ||
        getaddrinfo(own, NULL, &(struct addrinfo){.ai_flags = AI_CANONNAME}, &found) != 0)
        return false;
    bool same = strcasecmp(name, found->ai_canonname) == 0;
    freeaddrinfo(found);
    return same;
}

/* Any site can point a name of its own at our address, and have a visitor's browser read from it.
 * A port that is published from a container is no safer, though it is not on loopback here. */
static bool is_meant_for_us(const struct web *web, struct MHD_Connection *connection)
{
    const char *host =
        MHD_lookup_connection_value(connection, MHD_HEADER_KIND, MHD_HTTP_HEADER_HOST);
    struct address named;
    struct strbuf text;
    if (host == NULL)
        return true;
    strbuf_set(&text, "%s:80", host);
    if (!address_parse(host, &named, &(struct error){""}) &&
        !address_parse(text.text, &named, &(struct error){""}))
        return false;
    if (address_is_numeric(&named) || strcasecmp(named.host, "localhost") == 0 ||
        strcasecmp(named.host, web->asked.host) == 0)
        return true;
    if (web->names != NULL)
        return is_listed(named.host, web->names);
    return !address_is_loopback(&web->bound) &&
           (is_private(named.host) || is_this_machine(named.host));
}

/* NOLINTBEGIN(readability-non-const-parameter): the library sets the type. */
static enum MHD_Result answer(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_size, void **request)
/* NOLINTEND(readability-non-const-parameter) */
{
    struct web *web = context;
    (void)version, (void)upload, (void)upload_size, (void)request;
    struct message *fresh = atomic_exchange(&web->fresh, NULL);
    if (fresh != NULL) {
        message_unref(web->status);
        web->status = fresh;
    }
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return answer_plainly(connection, MHD_HTTP_METHOD_NOT_ALLOWED,
                              "the dashboard is read-only; use GET");
    /* A load balancer's probe may bear any name, and learns nothing of the job. */
    if (strcmp(path, "/healthz") != 0 && !is_meant_for_us(web, connection))
        return answer_plainly(connection, MHD_HTTP_FORBIDDEN,
                              "the dashboard does not know that name; call it by its address, or "
                              "add the name to --http-names");
    if (web->status == NULL || clock_now_ms() > web->shown_at_ms + SILENCE_MS)
        return answer_plainly(connection, MHD_HTTP_SERVICE_UNAVAILABLE,
                              "the coordinator is starting, or is stuck");
    if (strcmp(path, "/healthz") == 0)
        return answer_plainly(connection, MHD_HTTP_OK, "ok");
    for (enum route_id id = 0; id < ROUTES; id++)
        if (strcmp(path, routes[id].path) == 0)
            return answer_route(web, connection, id);
    return answer_plainly(connection, MHD_HTTP_NOT_FOUND,
                          "there is no such page; try /, /metrics, /status.json or /healthz");
}

/* Returns a listening socket and fills in the port, or returns -1 with errno set. */
static int listen_on(struct address *address)
{
    char port[8];
    struct addrinfo *found;
    snprintf(port, sizeof port, "%u", address->port);
    errno = EINVAL;
    if (getaddrinfo(address->host, port,
                    &(struct addrinfo){.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM},
                    &found) != 0)
        return -1;
    int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool ok = fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
              bind(fd, found->ai_addr, found->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0 &&
              getsockname(fd, found->ai_addr, &found->ai_addrlen) == 0 &&
              getnameinfo(found->ai_addr, found->ai_addrlen, NULL, 0, port, sizeof port,
                          NI_NUMERICSERV) == 0;
    int cause = errno;
    address->port = (uint16_t)strtoul(port, NULL, 10);
    freeaddrinfo(found);
    if (!ok && fd >= 0)
        close(fd);
    errno = cause;
    return ok ? fd : -1;
}

static bool start(struct web *web, struct error *error)
{
    if (!address_resolve(&web->asked, &web->bound, error))
        return FAIL(error, "--http: %s", error->text);
    int fd = listen_on(&web->bound);
    if (fd < 0)
        return FAIL(error,
                    "cannot serve the dashboard on %s: %s; give --http another address, or port 0 "
                    "for a free one",
                    address_format(&web->asked).text, strerror(errno));
    web->daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer, web,
        MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS, MHD_OPTION_END);
    return web->daemon != NULL ||
           FAIL(error, "cannot start the dashboard: %s; raise the limit on processes",
                strerror(errno));
}

struct web *web_open(const struct address *address, const char *names, const char *dir,
                     struct error *error)
{
    struct web *web = xcalloc(1, sizeof *web);
    web->asked = *address;
    web->names = names;
    web->dir = dir;
    if (!start(web, error)) {
        free(web);
        return NULL;
    }
    log_info("the dashboard is at http://%s/%s", address_format(&web->bound).text,
             address_is_loopback(&web->bound) ? "" : ", and anyone who can reach it may read it");
    return web;
}

struct address web_address(const struct web *web)
{
    struct address address = web->asked;
    address.port = web->bound.port;
    return address;
}

void web_close(struct web *web)
{
    if (web == NULL)
        return;
    MHD_stop_daemon(web->daemon);
    for (enum route_id id = 0; id < ROUTES; id++)
        if (web->kept[id].response != NULL)
            MHD_destroy_response(web->kept[id].response);
    database_close(web->database);
    message_unref(web->status);
    message_unref(web->fresh);
    free(web);
}

void web_show(struct web *web, struct message *status)
{
    web->shown_at_ms = clock_now_ms();
    message_unref(atomic_exchange(&web->fresh, status));
}
