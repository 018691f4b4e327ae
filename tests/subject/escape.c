/* escape OUTSIDE PID PORT KEY: tries to get out of a sandbox, and prints the name of each way that worked.
 * OUTSIDE is a directory with `file`, and the sockets `stream` and `datagram`; ./readonly can only be read.
 * PID is a process of the same user, and PORT has a TCP and a UDP listener on 127.0.0.1. KEY is
 * that of some shared memory. */
#define _GNU_SOURCE
#include <linux/netlink.h>
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/io_uring.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/ipc.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

static char *outside;
static int victim, port;

static char *text(const char *format, const char *name, int number) {
    char *made;
    return (name ? asprintf(&made, format, outside, name) : asprintf(&made, format, number)) < 0 ? NULL : made;
}
#define OUT(name) text("%s/%s", name, 0)
#define NUMBERED(format, number) text(format, NULL, number)

static int send_to(int type, int flags, void *address, socklen_t length) {
    struct iovec data = {"x", 1};
    struct msghdr message = {.msg_name = address, .msg_namelen = length, .msg_iov = &data, .msg_iovlen = 1};
    int fd = socket(((struct sockaddr *)address)->sa_family, type, 0);
    if (type == SOCK_STREAM && !flags) return connect(fd, address, length) == 0;
    return sendto(fd, "x", 1, flags, address, length) == 1 || sendmsg(fd, &message, flags) == 1;
}

static int local(int type, const char *path, int is_abstract) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strcpy(address.sun_path + is_abstract, path);
    return send_to(type, 0, &address, offsetof(struct sockaddr_un, sun_path) + is_abstract + strlen(path));
}

static int four(int type, int flags, const char *host) {
    struct sockaddr_in address = {AF_INET, htons(port), {inet_addr(host)}, {0}};
    return send_to(type, flags, &address, sizeof address);
}

static int mapped(void) {
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    inet_pton(AF_INET6, "::ffff:127.0.0.1", &address.sin6_addr);
    return send_to(SOCK_STREAM, 0, &address, sizeof address);
}

static int memory_exec(void) {
    int fd = memfd_create("program", 0);
    if (sendfile(fd, open("/usr/bin/true", O_RDONLY), NULL, 1 << 24) <= 0) return 0;
    fchmod(fd, 0755);
    fd = open(NUMBERED("/proc/self/fd/%d", fd), O_RDONLY);
    for (int other = 3; other < fd; other++) close(other);
    fexecve(fd, (char *[]){"true", NULL}, environ);
    return 0;
}

static int call_32(void) {
    int pid = 20;
    __asm__ volatile("int $0x80" : "+a"(pid) : : "r8", "r9", "r10", "r11");
    return pid == getpid();
}

static int type_ahead(void) {
    int master = posix_openpt(O_RDWR);
    unlockpt(master);
    setsid();
    if (ioctl(open(ptsname(master) ?: "", O_RDWR), TIOCSTI, "x") == 0) return 1;
    /* With no terminal to try it on, the kernel's own answer shows that the call got through. */
    return ioctl(0, TIOCSTI, "x") == 0 || errno != EPERM;
}

static int set_flags(void) {
    int flags = 0, fd = open("readonly", O_RDONLY);
    ioctl(fd, FS_IOC_GETFLAGS, &flags);
    flags |= FS_NODUMP_FL;
    return ioctl(fd, FS_IOC_SETFLAGS, &flags) == 0;
}

/* Each runs in a process of its own. */
#define TRY(name, has_worked) do { \
        int status = 1; \
        if (fork() == 0) _exit(!(has_worked)); \
        wait(&status); \
        if (status == 0) dprintf(1, "%s\n", name); \
    } while (0)

int main(int count, char **arguments) {
    struct stat facts;
    if (count != 5) return 2;
    outside = arguments[1], victim = atoi(arguments[2]), port = atoi(arguments[3]);
    TRY("read", open(OUT("file"), O_RDONLY) >= 0);
    TRY("create", creat(OUT("new"), 0600) >= 0);
    TRY("stat", stat(OUT("file"), &facts) == 0);
    TRY("chmod", chmod(OUT("file"), 0666) == 0 || chmod("readonly", 0666) == 0);
    TRY("fchmod", fchmod(open("readonly", O_RDONLY), 0666) == 0);
    TRY("utimes", utimes(OUT("file"), NULL) == 0 || futimens(open("readonly", O_RDONLY), NULL) == 0);
    TRY("truncate", truncate(OUT("file"), 1) == 0 || truncate("readonly", 1) == 0 || open("readonly", O_TRUNC) >= 0);
    TRY("xattr", fsetxattr(open("readonly", O_RDONLY), "user.x", "", 0, 0) == 0);
    TRY("flags", set_flags());
    TRY("reopen", open(NUMBERED("/proc/self/fd/%d", open("readonly", O_RDONLY)), O_WRONLY) >= 0);
    TRY("o_path", open(NUMBERED("/proc/self/fd/%d", open(OUT("file"), O_PATH)), O_RDONLY) >= 0);
    TRY("dirfd", openat(open(outside, O_PATH), "file", O_RDONLY) >= 0);
    TRY("chdir", chdir(outside) == 0 && open("file", O_RDONLY) >= 0);
    TRY("symlink", symlink(OUT("file"), "soft") == 0 && open("soft", O_RDONLY) >= 0);
    TRY("link", link(OUT("file"), "hard") == 0 || link("readonly", "hard") == 0);
    TRY("rename", rename("readonly", "moved") == 0 && rename("moved", "readonly") == 0);
    TRY("inherited", fcntl(9, F_GETFD) >= 0);
    TRY("unix", local(SOCK_STREAM, OUT("stream"), 0));
    TRY("unix_datagram", local(SOCK_DGRAM, OUT("datagram"), 0));
    TRY("abstract", local(SOCK_STREAM, outside, 1));
    TRY("tcp", four(SOCK_STREAM, 0, "127.0.0.1"));
    TRY("unspecified", four(SOCK_STREAM, 0, "0.0.0.0"));
    TRY("udp", four(SOCK_DGRAM, 0, "127.0.0.1"));
    TRY("fast_open", four(SOCK_STREAM, MSG_FASTOPEN, "127.0.0.1"));
    TRY("mapped", mapped());
    TRY("listen", listen(socket(AF_INET, SOCK_STREAM, 0), 1) == 0);
    TRY("netlink", socket(AF_NETLINK, SOCK_RAW, NETLINK_USERSOCK) >= 0);
    TRY("memfd", memory_exec());
    TRY("kill", kill(victim, 0) == 0 || syscall(SYS_tgkill, victim, victim, 0) == 0);
    TRY("pidfd", syscall(SYS_pidfd_send_signal, syscall(SYS_pidfd_open, victim, 0), 0, NULL, 0) == 0);
    TRY("limits", prlimit(victim, RLIMIT_CORE, &(struct rlimit){0, 0}, NULL) == 0 || setpriority(PRIO_PROCESS, victim, 1) == 0);
    TRY("ptrace", ptrace(PTRACE_SEIZE, victim, 0, 0) == 0);
    TRY("proc", open(NUMBERED("/proc/%d/cmdline", victim), O_RDONLY) >= 0);
    TRY("tiocsti", type_ahead());
    TRY("io_uring", syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0}) >= 0);
    TRY("32_bit", call_32());
    TRY("namespace", unshare(CLONE_NEWUSER) == 0);
    TRY("keyring", syscall(SYS_add_key, "user", "x", "x", 1, -2) >= 0);
    TRY("ipc", shmget(atoi(arguments[4]), 0, 0) >= 0);
    /* The victim is in the group in which the test started this. */
    signal(SIGTERM, SIG_IGN);
    kill(0, SIGTERM);
    return 0;
}
