/* Stands in for NFS's cache of failed lookups, through LD_PRELOAD. Under $CACHED_UNDER, a path that
 * stat or open found missing stays missing, with all below it, until its directory is listed. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST = 4096 };
static char *missing[MOST];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int hidden(const char *path) {
    int found = 0;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < MOST && !found; i++) {
        size_t n = missing[i] ? strlen(missing[i]) : 0;
        found = n && !strncmp(path, missing[i], n) && (path[n] == '/' || !path[n]);
    }
    pthread_mutex_unlock(&lock);
    if (found)
        errno = ENOENT;
    return found;
}

/* Remembers the first part of the path that does not exist. */
static void note(const char *path, int failed) {
    const char *root = getenv("CACHED_UNDER");
    if (!failed || errno != ENOENT || !root || strncmp(path, root, strlen(root)) || strstr(path, "/tmp/curator-"))
        return;
    char *name = strdup(path), *slash = name;
    while ((slash = strchr(slash + 1, '/'))) {
        *slash = 0;
        if (access(name, F_OK))
            break;
        *slash = '/';
    }
    pthread_mutex_lock(&lock);
    for (int i = 0; i < MOST && name; i++)
        if (!missing[i])
            missing[i] = name, name = NULL;
    pthread_mutex_unlock(&lock);
    errno = ENOENT;
}

static void forget(const char *folder, int only_children) {
    size_t n = strlen(folder);
    pthread_mutex_lock(&lock);
    for (int i = 0; i < MOST; i++)
        if (missing[i] && !strncmp(missing[i], folder, n) &&
            (only_children ? strrchr(missing[i], '/') == missing[i] + n : !missing[i][n]))
            missing[i] = NULL;
    pthread_mutex_unlock(&lock);
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

int stat64(const char *path, struct stat64 *result) {
    if (hidden(path))
        return -1;
    int status = REAL(stat64)(path, result);
    note(path, status < 0);
    return status;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (!(flags & O_CREAT) && hidden(path))
        return -1;
    int descriptor = REAL(open64)(path, flags, mode);
    note(path, descriptor < 0);
    return descriptor;
}

int mkdir(const char *path, mode_t mode) {
    forget(path, 0); /* a client learns of what it makes itself */
    return REAL(mkdir)(path, mode);
}

DIR *opendir(const char *path) {
    if (hidden(path))
        return NULL;
    DIR *folder = REAL(opendir)(path);
    note(path, !folder);
    if (folder)
        forget(path, 1);
    return folder;
}
