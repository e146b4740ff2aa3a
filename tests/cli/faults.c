/* Preloaded into train, to make something happen at a chosen system call, and so at a chosen point of the run.

   FAULT="CALL N ACTION" acts at the Nth call of read, write, fsync or rename. The actions are these:
     fail   The call fails with EIO. A write first gets halfway.
     kill   The process is killed there: before the call, or halfway through a write.
     fill   From then on the disk is full for the files whose paths hold FAULT_FULL.
     drop   From then on, what pwrite writes to the counted files is lost without an error.
     close  The reader of standard output and standard error goes away.
     run    The shell runs FAULT_COMMAND, in which $PPID is this process, and the call waits for it.
   Only calls on files whose paths hold FAULT_FILE are counted, and only after a write that holds the text FAULT_AFTER,
   if those are set. Apart from all that, FAULT="write 0 slow" delays the writes of every thread but the first, and
   FAULT="open 0 hide" makes openat miss the files whose names hold FAULT_FILE. */

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NO_FILE = -1, NO_OFFSET = -1, SLOW_WRITE_MICROSECONDS = 20000 };

static atomic_bool has_seen_text, disk_is_full, drops_writes;

static bool action_is(const char *action) {
    const char *fault = getenv("FAULT");
    return fault && strstr(fault, action);
}

/* Every file matches a variable that is not set. */
static bool path_holds(int fd, const char *variable) {
    const char *part = getenv(variable);
    if (!part) return true;
    char link[32];
    char path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, part);
}

static bool is_due(const char *call, int fd) {
    static atomic_long calls;
    const char *fault = getenv("FAULT");
    if (!fault || strncmp(fault, call, strlen(call)) != 0) return false;
    if (getenv("FAULT_AFTER") && !has_seen_text) return false;
    if (!path_holds(fd, "FAULT_FILE")) return false;
    return atomic_fetch_add(&calls, 1) + 1 == strtol(fault + strlen(call), NULL, 10);
}

static void close_outputs(void) {
    int ends[2];
    if (pipe(ends) != 0) abort();
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    close(ends[0]);
    close(ends[1]);
}

/* system(3) would not do, since it ignores SIGINT and SIGQUIT while it waits. */
static void run_command(void) {
    char *words[] = {(char[]){"env"},
                     (char[]){"-u"},
                     (char[]){"LD_PRELOAD"},
                     (char[]){"bash"},
                     (char[]){"-c"},
                     getenv("FAULT_COMMAND"),
                     NULL};
    pid_t child;
    if (posix_spawnp(&child, words[0], NULL, NULL, words, environ) != 0) abort();
    TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
}

/* Returns whether the call is to fail. */
static bool strike(void) {
    if (action_is("kill")) kill(getpid(), SIGKILL);
    if (action_is("fill")) disk_is_full = true;
    if (action_is("drop")) drops_writes = true;
    if (action_is("close")) close_outputs();
    if (action_is("run")) run_command();
    errno = EIO;
    return action_is("fail");
}

static bool fails(const char *call, int fd) { return is_due(call, fd) && strike(); }

static void look_for_text(const void *data, size_t size) {
    const char *text = getenv("FAULT_AFTER");
    if (text && memmem(data, size, text, strlen(text))) has_seen_text = true;
}

static ssize_t write_for_real(int fd, const void *data, size_t size, off_t offset) {
    if (offset == NO_OFFSET) return syscall(SYS_write, fd, data, size);
    if (drops_writes && path_holds(fd, "FAULT_FILE")) return (ssize_t)size;
    return syscall(SYS_pwrite64, fd, data, size, offset);
}

static ssize_t write_with_faults(int fd, const void *data, size_t size, off_t offset) {
    if (fd <= STDERR_FILENO) return write_for_real(fd, data, size, offset);
    if (action_is("slow") && gettid() != getpid()) usleep(SLOW_WRITE_MICROSECONDS);
    if (is_due("write", fd)) {
        if (action_is("fail") || action_is("kill")) write_for_real(fd, data, size / 2, offset);
        if (strike()) return -1;
    }
    look_for_text(data, size);
    if (disk_is_full && path_holds(fd, "FAULT_FULL")) {
        errno = ENOSPC;
        return -1;
    }
    return write_for_real(fd, data, size, offset);
}

ssize_t write(int fd, const void *data, size_t size) { return write_with_faults(fd, data, size, NO_OFFSET); }

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset) {
    return write_with_faults(fd, data, size, offset);
}

int openat(int folder, const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const bool has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
    const mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    const char *hidden = getenv("FAULT_FILE");
    if (action_is("hide") && hidden && strstr(name, hidden)) {
        errno = ENOENT;
        return -1;
    }
    return (int)syscall(SYS_openat, folder, name, flags, mode);
}

ssize_t read(int fd, void *data, size_t size) { return fails("read", fd) ? -1 : syscall(SYS_read, fd, data, size); }

ssize_t pread(int fd, void *data, size_t size, off_t offset) {
    return fails("read", fd) ? -1 : syscall(SYS_pread64, fd, data, size, offset);
}

int fsync(int fd) { return fails("fsync", fd) ? -1 : (int)syscall(SYS_fsync, fd); }

int rename(const char *from, const char *to) {
    return fails("rename", NO_FILE) ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}
