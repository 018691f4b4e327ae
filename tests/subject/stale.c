/* stale CASE SECRET: reads a secret, then makes a call that a twin could be wrong about. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define SIZE 256
static char buffer[SIZE];

/* The kernel stores nothing between one entry and the next. */
static int entries(int secret)
{
    int directory = open("/", O_RDONLY);
    assert(read(secret, buffer, SIZE) == SIZE);
    ssize_t length = getdents64(directory, buffer, SIZE);
    return write(1, buffer, length) != length;
}

/* TCP throws away what is received with MSG_TRUNC. */
static int truncated(int secret)
{
    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof place;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    assert(!bind(listener, (void *)&place, size) && !listen(listener, 1));
    assert(!getsockname(listener, (void *)&place, &size) && !connect(client, (void *)&place, size));
    int server = accept(listener, NULL, NULL);
    /* A server is refused a secret, so only the other end is kept. */
    assert(write(server, buffer, SIZE) == SIZE && !close(server) && !close(listener));
    assert(read(secret, buffer, SIZE) == SIZE);
    ssize_t length = recv(client, buffer, SIZE, MSG_TRUNC);
    return write(1, buffer, length) != length;
}

static int unheard(int secret)
{
    int ends[2];
    assert(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends) && !close(ends[1]));
    assert(read(secret, buffer, SIZE) == SIZE);
    return send(ends[0], buffer, SIZE, MSG_NOSIGNAL) != -1 || errno != EPIPE;
}

static void idle(int signal)
{
    for (int round = 0; round < 4 * signal; round++)
        getppid();
}

static int interrupted(int secret)
{
    char kept[SIZE];
    assert(read(secret, kept, SIZE) == SIZE && !raise(SIGUSR1));
    return write(1, kept, SIZE) != SIZE;
}

/* The secret lies below the handler's stack, and is still needed. */
static int nested(int secret)
{
    char room[1 << 16];
    struct sigaction action = {.sa_handler = idle, .sa_flags = SA_ONSTACK};
    assert(!sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, NULL));
    assert(!sigaction(SIGUSR1, &action, NULL));
    return interrupted(secret);
}

static ucontext_t job, coroutine;

static void rest(void)
{
    idle(4);
}

static __attribute__((noinline)) int suspended(int secret)
{
    char kept[SIZE];
    assert(read(secret, kept, SIZE) == SIZE && !swapcontext(&job, &coroutine));
    return write(1, kept, SIZE) != SIZE;
}

/* The same with a coroutine's stack, of which no frame tells. */
static int switched(int secret)
{
    char room[1 << 16];
    assert(!getcontext(&coroutine));
    coroutine.uc_stack = (stack_t){.ss_sp = room, .ss_size = sizeof room};
    coroutine.uc_link = &job;
    makecontext(&coroutine, rest, 0);
    return suspended(secret);
}

int main(int count, char **words)
{
    assert(count == 3);
    int secret = open(words[2], O_RDONLY);
    if (!strcmp(words[1], "entries"))
        return entries(secret);
    if (!strcmp(words[1], "truncated"))
        return truncated(secret);
    if (!strcmp(words[1], "switched"))
        return switched(secret);
    return strcmp(words[1], "unheard") ? nested(secret) : unheard(secret);
}
