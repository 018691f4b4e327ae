/* Transactions for programs. Link with `pkg-config --cflags --libs sxn`.
 *
 * They need sxnd, and a caller that is root or in its [tx] users. A function that fails returns -1 or
 * NULL, and sets errno:
 *
 *   ECANCELED     it has lost a conflict, or one inside it was aborted; nothing has changed
 *   EIO           it could not begin or commit for another cause; nothing has changed
 *   ECONNREFUSED  sxnd is not running
 *   EACCES        the caller may not run transactions, or use that flag
 *   EPERM         the thread cannot call chroot, or a child of fork tries to end its parent's
 *   EAGAIN        too many transactions are open
 *   EINVAL        wrong use
 *   EINPROGRESS   it is committed, but recovery has to finish it
 *   ECONNRESET    its keeper was killed; recovery finishes the commit or drops it
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef SXN_H
#define SXN_H

#include <sys/stat.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SXN_STRICT 1u  /* refuse what cannot be undone, and abort; not for a handle */
#define SXN_NO_SYNC 2u /* the commit survives a kill, but not a power cut */
#define SXN_WAIT 4u    /* outside writers wait, for 30 seconds at most; only for root */

/* Why this thread's latest begin, end or run failed. Valid until the next one does. */
const char *sxn_cause(void);

/* For a thread with CAP_SYS_CHROOT: its plain calls become transactional, and those of the threads and
 * children that it starts. Nesting flattens: only the outermost end commits, and after an inner abort
 * it fails. Once that has returned the thread is outside, and what it opened inside can only be closed.
 * The thread no longer shares its root, working directory and umask with older ones. */
int sxn_xbegin(unsigned flags);
int sxn_xend(void);
int sxn_xabort(void);

/* Runs body in a transaction, and commits if it returns 0. Otherwise it aborts, and returns what body
 * did. After a conflict it runs body again, at most `retries` times, unless that has done what cannot
 * be undone. Memory is not rolled back. body must not longjmp or throw. */
int sxn_xrun(unsigned flags, unsigned retries, int (*body)(void *), void *argument);

/* For any caller: only what is done through the handle, and through the descriptors that it opens, is
 * transactional. Threads may share it. sxn_commit and sxn_abort free it, also when they fail. An
 * ordinary user's commit fails while a file is still open for writing. */
typedef struct sxn_tx sxn_tx;

sxn_tx *sxn_begin(unsigned flags);
int sxn_commit(sxn_tx *tx);
int sxn_abort(sxn_tx *tx);
int sxn_run(unsigned flags, unsigned retries, int (*body)(sxn_tx *, void *), void *argument);

/* As the calls without `sxn_`. A directory is AT_FDCWD or a descriptor, which stands for its path. The
 * flags are AT_SYMLINK_NOFOLLOW, AT_EACCESS and AT_REMOVEDIR. To list a directory, use fdopendir. */
int sxn_openat(sxn_tx *tx, int directory, const char *path, int flags, mode_t mode);
int sxn_faccessat(sxn_tx *tx, int directory, const char *path, int mode, int flags);
int sxn_fstatat(sxn_tx *tx, int directory, const char *path, struct stat *status, int flags);
ssize_t sxn_readlinkat(sxn_tx *tx, int directory, const char *path, char *buffer, size_t size);
int sxn_mkdirat(sxn_tx *tx, int directory, const char *path, mode_t mode);
int sxn_unlinkat(sxn_tx *tx, int directory, const char *path, int flags);
int sxn_renameat(sxn_tx *tx, int old_directory, const char *old_path, int new_directory, const char *new_path);
int sxn_linkat(sxn_tx *tx, int old_directory, const char *old_path, int new_directory, const char *new_path);
int sxn_symlinkat(sxn_tx *tx, const char *target, int directory, const char *path);
int sxn_fchmodat(sxn_tx *tx, int directory, const char *path, mode_t mode);
int sxn_fchownat(sxn_tx *tx, int directory, const char *path, uid_t uid, gid_t gid, int flags);

#ifdef __cplusplus
}
#endif

#endif
