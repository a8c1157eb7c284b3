#include "common/s3/credential_process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wordexp.h>

#include "common/os/clock.h"
#include "common/os/process.h"
#include "common/util/xalloc.h"

enum { MOST_SECONDS = 60, LOOK_MS = 10 };

#define MOST_OUTPUT (64 * KIB)

/* What it writes to stderr is dropped, since that may hold keys too. Returns an errno value. */
static int start(char **words, int output, pid_t *pid)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_addclose(&files, PARENT_FD);
    int failure = posix_spawnp(pid, words[0], &files, &attributes, words, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return failure;
}

static bool await_exit(pid_t pid, struct http *http, struct error *error)
{
    int status = 0;
    uint64_t deadline_ms = clock_now_ms() + MOST_SECONDS * (uint64_t)1000;
    while (waitpid(pid, &status, WNOHANG) == 0) {
        if (clock_now_ms() >= deadline_ms) {
            kill(-pid, SIGKILL);
            waitpid(pid, NULL, 0);
            return FAIL(error, "it has not ended in %d seconds", MOST_SECONDS);
        }
        http_await(http, clock_now_ms() + LOOK_MS);
    }
    return status == 0 || FAIL(error, "it %s", exit_describe(status).text);
}

char *credential_process_run(const char *command, struct http *http, struct error *error)
{
    wordexp_t words = {0};
    if (wordexp(command, &words, WRDE_NOCMD) != 0) {
        error_set(error, "it is not one command with its arguments");
        return NULL;
    }
    pid_t pid = 0;
    int output = memfd_create("credentials", MFD_CLOEXEC);
    int failure = output < 0 ? errno : words.we_wordc == 0 ? ENOENT : 0;
    failure = failure != 0 ? failure : start(words.we_wordv, output, &pid);
    char *text = xcalloc(MOST_OUTPUT + 1, 1);
    bool ok = (failure == 0 || FAIL(error, "it cannot be started: %s", strerror(failure))) &&
              await_exit(pid, http, error) &&
              (pread(output, text, MOST_OUTPUT, 0) > 0 || FAIL(error, "it has printed nothing"));
    if (output >= 0)
        close(output);
    wordfree(&words);
    if (ok)
        return text;
    free(text);
    return NULL;
}
