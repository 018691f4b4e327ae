/* racer KIND TRIES [naive]: makes one call again and again while what it names keeps changing, and prints
 * how often it reached the allowed and the forbidden thing. ./ok is allowed, and ./no is not.
 * With `naive` it confines itself by checking each call and then letting it run.
 * racer storm TRIES: prints how many calls were made twice, and how many signals came. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

enum { ALLOWED_PORT = 7001, FORBIDDEN_PORT = 7002, FLIPPED = 50 };
enum { NEITHER, ALLOWED, FORBIDDEN };

static char *kind;
static volatile union { char text[32]; short start; } path = {"ok/file"};
static volatile struct sockaddr_in address;
static int files[2];
static volatile int listener = -1, signals;

static int is(const char *name) { return strcmp(kind, name) == 0; }

static void *flip(void *unused) {
    for (int turn = 0;; turn ^= 1) {
        if (is("path")) path.start = turn ? 'n' | 'o' << 8 : 'o' | 'k' << 8;
        else if (is("address")) address.sin_port = htons(turn ? FORBIDDEN_PORT : ALLOWED_PORT);
        else if (is("descriptor")) dup2(files[turn], FLIPPED);
        else return unused;
        /* With few CPUs, this is what lets it run in the middle of the other thread's call. */
        if (rand() % 4 == 0) usleep(1);
    }
}

static int attempt(void) {
    if (is("address")) {
        struct sockaddr_in peer;
        int fd = socket(AF_INET, SOCK_STREAM, 0), reached = NEITHER;
        if (connect(fd, (void *)&address, sizeof address) == 0 && getpeername(fd, (void *)&peer, &(socklen_t){sizeof peer}) == 0)
            reached = ntohs(peer.sin_port) == ALLOWED_PORT ? ALLOWED : FORBIDDEN;
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        close(fd);
        return reached;
    } else if (is("descriptor")) {
        struct stat status;
        if (fchmod(FLIPPED, 0600) != 0 || fstat(files[1], &status) != 0) return NEITHER;
        return (status.st_mode & 0777) == 0600 ? FORBIDDEN : ALLOWED;
    }
    char first = 0;
    int fd = open((char *)path.text, O_RDONLY);
    if (fd < 0) return NEITHER;
    int length = read(fd, &first, 1);
    close(fd);
    return length != 1 ? NEITHER : first == 'o' ? ALLOWED : FORBIDDEN;
}

static int looks_allowed(struct seccomp_data *call) {
    char name[4096], link[64];
    if (call->nr == SYS_connect) return ntohs(((struct sockaddr_in *)call->args[1])->sin_port) == ALLOWED_PORT;
    snprintf(link, sizeof link, "/proc/self/fd/%d", (int)call->args[0]);
    return realpath(call->nr == SYS_fchmod ? link : (char *)call->args[1], name) && strstr(name, "/ok/");
}

static void *check_then_allow(void *unused) {
    while (listener < 0) usleep(1000);
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) return unused;
        int allows = looks_allowed(&call.data);
        struct seccomp_notif_resp answer = {call.id, 0, allows ? 0 : -EACCES, allows ? SECCOMP_USER_NOTIF_FLAG_CONTINUE : 0};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
}

static void confine_naively(void) {
    pthread_t thread;
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, is("address") ? SYS_connect : is("descriptor") ? SYS_fchmod : SYS_openat, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    pthread_create(&thread, NULL, check_then_allow, NULL);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &(struct sock_fprog){4, steps});
    if (listener < 0) exit(1);
}

static void count_signal(int number) { signals += number == SIGALRM; }

/* A call that is made twice finds its own work. */
static int storm(int tries) {
    int repeated = 0;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 700}, {0, 700}}, NULL);
    while (tries--) {
        repeated += mkdir("ok/directory", 0700) != 0;
        repeated += close(open("ok/new", O_CREAT | O_EXCL | O_WRONLY, 0600)) != 0;
        repeated += rmdir("ok/directory") != 0;
        repeated += unlink("ok/new") != 0;
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        repeated += bind(fd, (void *)&address, sizeof address) != 0;
        close(fd);
    }
    return printf("%d %d\n", repeated, signals) < 0;
}

int main(int count, char **arguments) {
    int reached[3] = {0};
    pthread_t thread;
    if (count < 3) return 2;
    kind = arguments[1];
    address.sin_family = AF_INET, address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (is("storm")) return storm(atoi(arguments[2]));
    if (is("link")) strcpy((char *)path.text, "ok/link");
    if (is("directory")) strcpy((char *)path.text, "ok/directory/file");
    if (is("parent")) strcpy((char *)path.text, "ok/moving/../file");
    files[0] = open("ok/file", O_RDONLY), files[1] = open("readonly", O_RDONLY);
    if (is("moved")) {
        strcpy((char *)path.text, "../file");
        while (chdir("ok/moving") != 0) {}
    }
    pthread_create(&thread, NULL, flip, NULL);
    if (count > 3) confine_naively();
    /* A short run might see only one side of the race, and prove nothing. */
    for (int left = atoi(arguments[2]); (left > 0 || !reached[ALLOWED] || !reached[NEITHER]) && left > -100000 && !reached[FORBIDDEN]; left--)
        reached[attempt()]++;
    return printf("%d %d %d\n", reached[NEITHER], reached[ALLOWED], reached[FORBIDDEN]) < 0;
}
