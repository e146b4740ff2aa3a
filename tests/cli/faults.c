/* Preloaded into train. FAULT="CALL N fail" makes the Nth write, fsync or rename fail, and "CALL N kill" kills the
   process there: before the call, or halfway through a write. "write 0 slow" delays the writes of every thread but the
   first. */

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_due(const char *call) {
    static atomic_long calls;
    const char *fault = getenv("FAULT");
    return fault && strncmp(fault, call, strlen(call)) == 0 && ++calls == strtol(fault + strlen(call), NULL, 10);
}

static int strike(void) {
    const char *fault = getenv("FAULT");
    if (fault && strstr(fault, "kill")) kill(getpid(), SIGKILL);
    errno = EIO;
    return -1;
}

ssize_t write(int fd, const void *data, size_t size) {
    const char *fault = getenv("FAULT");
    if (fault && strstr(fault, "slow") && gettid() != getpid()) usleep(20000);
    const bool due = fd > STDERR_FILENO && is_due("write");
    const long written = syscall(SYS_write, fd, data, due ? size / 2 : size);
    return due ? strike() : written;
}

int fsync(int fd) { return is_due("fsync") ? strike() : (int)syscall(SYS_fsync, fd); }

int rename(const char *from, const char *to) {
    return is_due("rename") ? strike() : renameat(AT_FDCWD, from, AT_FDCWD, to);
}
