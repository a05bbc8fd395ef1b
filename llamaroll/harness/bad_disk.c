// Preloaded into llama-server, this makes the files of its disk cache fail. They are full while the folder $BAD_DISK has a
// file named "full", and hang while it has one named "hang".

#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static int is(const char * state) {
    char path[4096];
    snprintf(path, sizeof(path), "%s/%s", getenv("BAD_DISK"), state);
    return access(path, F_OK) == 0;
}

// returns whether the file is one of the cache's, once the disk answers
static int reach(int fd) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof(path) - 1) < 0 || !strstr(path, "/prompt-cache/")) return 0;
    while (is("hang")) usleep(1000);
    return 1;
}

ssize_t read(int fd, void * data, size_t size) {
    reach(fd);
    return syscall(SYS_read, fd, data, size);
}

ssize_t writev(int fd, const struct iovec * parts, int count) {
    if (!reach(fd) || !is("full")) return syscall(SYS_writev, fd, parts, count);
    if (lseek(fd, 0, SEEK_CUR) == 0 && parts[0].iov_len > 1) return syscall(SYS_write, fd, parts[0].iov_base, parts[0].iov_len/2);
    errno = ENOSPC;
    return -1;
}

ssize_t write(int fd, const void * data, size_t size) {
    return writev(fd, &(struct iovec) { (void *) data, size }, 1);
}
