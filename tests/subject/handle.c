/* handle commit|abort: makes every call of sxn.h in the directory that it is started in. */
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sxn.h>
#include <unistd.h>

static int give_up(sxn_tx *tx, void *unused)
{
    (void)unused;
    assert(sxn_mkdirat(tx, AT_FDCWD, "never", 0777) == 0);
    errno = EDOM;
    return 7;
}

int main(int count, char **arguments)
{
    assert(count == 2);
    assert(sxn_xend() == -1 && errno == EINVAL && strstr(sxn_cause(), "no transaction"));
    assert(!sxn_begin(8) && !sxn_begin(SXN_STRICT) && errno == EINVAL && sxn_commit(NULL) == -1);
    assert(sxn_run(0, 3, give_up, NULL) == 7 && errno == EDOM && access("never", F_OK) == -1);
    if (geteuid() != 0) {
        assert(sxn_xbegin(0) == -1 && errno == EPERM && strstr(sxn_cause(), "handle"));
        assert(!sxn_begin(SXN_WAIT) && errno == EACCES);
    }

    sxn_tx *tx = sxn_begin(SXN_NO_SYNC);
    assert(tx && sxn_mkdirat(tx, AT_FDCWD, "made/", 0750) == 0);
    int made = sxn_openat(tx, AT_FDCWD, "made", O_RDONLY | O_DIRECTORY, 0);
    int file = sxn_openat(tx, made, "../made/draft", O_WRONLY | O_CREAT | O_EXCL, 0600);
    assert(made >= 0 && file >= 0 && write(file, "text", 4) == 4 && close(file) == 0);
    assert(sxn_renameat(tx, made, "draft", AT_FDCWD, "made/file") == 0);
    assert(sxn_linkat(tx, made, "file", made, "same") == 0 && sxn_symlinkat(tx, "file", made, "link") == 0);
    assert(sxn_fchmodat(tx, made, "link", 0640) == 0 && sxn_fchownat(tx, made, "link", -1, getgid(), 0) == 0);
    assert(sxn_mkdirat(tx, made, "gone", 0700) == 0 && sxn_unlinkat(tx, made, "gone", AT_REMOVEDIR) == 0);
    assert(sxn_unlinkat(tx, made, "gone", 0) == -1 && errno == ENOENT);
    assert(sxn_faccessat(tx, made, "link", R_OK, 0) == 0 && sxn_faccessat(tx, made, "link", X_OK, 0) == -1);
    assert(sxn_openat(tx, made, NULL, 0, 0) == -1 && errno == EFAULT);

    struct stat status;
    char target[8];
    assert(sxn_fstatat(tx, made, "link", &status, 0) == 0 && status.st_size == 4 && status.st_nlink == 2);
    assert(sxn_fstatat(tx, made, "link", &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(status.st_mode));
    assert(sxn_readlinkat(tx, made, "link", target, 3) == 3 && !memcmp(target, "fil", 3));
    assert(access("made", F_OK) == -1);
    assert((strcmp(arguments[1], "commit") ? sxn_abort(tx) : sxn_commit(tx)) == 0);
    assert(openat(made, "file", O_RDONLY) == -1);
    return 0;
}
