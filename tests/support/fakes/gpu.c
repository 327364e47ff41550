/* Stands in for NVIDIA's driver: built once as libnvidia-ml.so.1 and once as libcuda.so.1.
 *
 *   FAKE_GPUS=8192,4096    each GPU's memory in MiB      FAKE_GPUS_USED=0,3000    memory that others hold
 *   FAKE_GPUS_CPUS=1,2     each GPU's CPU mask (0: NVML does not know)
 *   FAKE_CUDA_LOG=FILE     cuInit appends its process id and CUDA_VISIBLE_DEVICES
 *   FAKE_CUDA_FIRST=N      every context lands on GPU N, whatever is visible
 *   FAKE_GPUS_LEDGER=DIR   holds a file GPU-PID-MIB for each pool, whose memory is free two seconds after its process
 *   FAKE_GPUS_MIG=0,2      how many slices each GPU has. One that has any refuses to tell its own memory.
 *   FAKE_GPUS_UNIFIED=1    no GPU has memory of its own, as on a GB10
 *   FAKE_GPUS_CACHED=900   that GPU is a NUMA node, as on a GH200, where so many MiB of cached files count as used
 *   FAKE_GPUS_EXCLUSIVE=DIR   exclusive-process mode: a GPU refuses a second process. DIR holds their locks.
 *
 * GPU n has the UUID GPU-00000000-0000-0000-0000-00000000000n. Its slice s, MIG-0000000s-...n, is a quarter of it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, MIG = 1000, EXCLUSIVE_PROCESS = 3 };
enum { CUDA_DEVICE_UNAVAILABLE = 46, CUDA_NOT_SUPPORTED = 801 };
typedef intptr_t Handle; /* the index plus one; for slice s, plus s + 1 times MIG */
typedef struct { unsigned pid; unsigned long long memory; unsigned instances[2]; } Process;

static long entry(const char *variable, int index) {
    const char *list = getenv(variable);
    for (; list && index; index--)
        list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL;
    return list ? atol(list) : 0;
}

static int count(void) {
    int n = 0;
    while (entry("FAKE_GPUS", n))
        n++;
    return n;
}

static int index_of(Handle gpu) { return gpu % MIG - 1; }
static int slices_of(Handle gpu) { return gpu > MIG ? 0 : entry("FAKE_GPUS_MIG", index_of(gpu)); }
static long cached_on(Handle gpu) { return entry("FAKE_GPUS_CACHED", index_of(gpu)); }

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *n) { *n = count(); return 0; }
int nvmlDeviceGetIndex(Handle gpu, unsigned *index) { *index = index_of(gpu); return 0; }
int nvmlDeviceIsMigDeviceHandle(Handle gpu, unsigned *is) { *is = gpu > MIG; return 0; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle gpu, Handle *parent) { *parent = gpu % MIG; return 0; }
int nvmlDeviceGetMigMode(Handle gpu, unsigned *now, unsigned *next) { return (*now = *next = !!slices_of(gpu)) ? 0 : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(Handle gpu, unsigned *n) { *n = 7; return 0; }
int nvmlDeviceGetNumaNodeId(Handle gpu, unsigned *node) { *node = 1; return cached_on(gpu) ? 0 : NOT_SUPPORTED; }
int nvmlDeviceGetComputeMode(Handle gpu, int *mode) { *mode = getenv("FAKE_GPUS_EXCLUSIVE") ? EXCLUSIVE_PROCESS : 0; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v2(Handle gpu, unsigned *n, void *list) { *n = 0; return 0; }
int nvmlDeviceGetUtilizationRates(Handle gpu, unsigned *rates) { rates[0] = rates[1] = 3; return gpu > MIG || slices_of(gpu) ? NOT_SUPPORTED : 0; }
int nvmlDeviceGetName(Handle gpu, char *name, unsigned size) { snprintf(name, size, "Fake GPU"); return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) {
    *gpu = index + 1;
    return index < (unsigned)count() ? 0 : INVALID;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle gpu, unsigned index, Handle *slice) {
    *slice = gpu + (index + 1) * MIG;
    return index < (unsigned)slices_of(gpu) ? 0 : NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *gpu) {
    *gpu = atoi(strrchr(uuid, '-') + 1) + 1 + (uuid[0] == 'M' ? (atoi(uuid + 4) + 1) * MIG : 0);
    return index_of(*gpu) < count() ? 0 : NOT_FOUND;
}

int nvmlDeviceGetUUID(Handle gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "%s-%08d-0000-0000-0000-%012d", gpu > MIG ? "MIG" : "GPU", gpu > MIG ? (int)gpu / MIG - 1 : 0,
             index_of(gpu));
    return 0;
}

/* A pool's file is touched whenever its process is seen alive. */
static long in_pools(int gpu) {
    DIR *ledger = getenv("FAKE_GPUS_LEDGER") ? opendir(getenv("FAKE_GPUS_LEDGER")) : NULL;
    long sum = 0, size;
    int index, pid;
    struct stat seen;
    for (struct dirent *pool; ledger && (pool = readdir(ledger));) {
        if (sscanf(pool->d_name, "%d-%d-%ld", &index, &pid, &size) != 3 || index != gpu)
            continue;
        if (kill(pid, 0) == 0)
            utimensat(dirfd(ledger), pool->d_name, NULL, 0);
        if (fstatat(dirfd(ledger), pool->d_name, &seen, 0) == 0 && time(NULL) - seen.st_mtime <= 2)
            sum += size;
    }
    if (ledger)
        closedir(ledger);
    return sum;
}

static long held_on(Handle gpu) { return entry("FAKE_GPUS_USED", index_of(gpu)) + in_pools(index_of(gpu)); }

/* Only on a NUMA node does anything show here. Elsewhere it is as in a container, which sees no other's process. */
int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *n, Process *list) {
    if ((*n = *n && cached_on(gpu) && held_on(gpu)))
        list[0] = (Process){1, held_on(gpu) << 20};
    return 0;
}

int nvmlDeviceGetMemoryInfo(Handle gpu, unsigned long long *memory) {
    if (getenv("FAKE_GPUS_UNIFIED"))
        return NOT_SUPPORTED;
    if (slices_of(gpu))
        return NO_PERMISSION;
    memory[0] = (entry("FAKE_GPUS", index_of(gpu)) << 20) / (gpu > MIG ? 4 : 1);
    memory[2] = (held_on(gpu) + cached_on(gpu)) << 20;
    memory[1] = memory[0] - memory[2];
    return 0;
}

int nvmlDeviceGetCpuAffinity(Handle gpu, unsigned words, unsigned long *mask) {
    memset(mask, 0, words * sizeof *mask);
    return (mask[0] = entry("FAKE_GPUS_CPUS", index_of(gpu))) ? 0 : NOT_SUPPORTED;
}

static __thread void *current;
static int context;

int cuInit(unsigned flags) {
    FILE *log = getenv("FAKE_CUDA_LOG") ? fopen(getenv("FAKE_CUDA_LOG"), "a") : NULL;
    if (log) {
        fprintf(log, "%d %s\n", getpid(), getenv("CUDA_VISIBLE_DEVICES"));
        fclose(log);
    }
    return 0;
}

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *n) { *n = count(); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuCtxGetCurrent(void **found) { *found = current; return 0; }
int cuCtxSetCurrent(void *chosen) { current = chosen; return 0; }

int cuDevicePrimaryCtxRetain(void **made, int device) {
    if (getenv("FAKE_GPUS_EXCLUSIVE") && !context) {
        char lock[4096];
        snprintf(lock, sizeof lock, "%s/gpu-%d", getenv("FAKE_GPUS_EXCLUSIVE"), atoi(getenv("CUDA_VISIBLE_DEVICES")));
        if (flock(open(lock, O_CREAT | O_RDWR | O_CLOEXEC, 0666), LOCK_EX | LOCK_NB))
            return CUDA_DEVICE_UNAVAILABLE;
    }
    context = 1;
    *made = &context;
    return 0;
}

int cuDeviceGetUuid(char *uuid, int device) {
    const char *first = getenv(getenv("FAKE_CUDA_FIRST") ? "FAKE_CUDA_FIRST" : "CUDA_VISIBLE_DEVICES");
    memset(uuid, 0, 16);
    uuid[15] = atoi(first[0] > '9' ? first + 28 : first);
    return 0;
}

static int unsupported(void) { return CUDA_NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    Dl_info self;
    dladdr(unsupported, &self);
    void *found = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    *function = found ? found : (void *)unsupported;
    if (status)
        *status = 0;
    return 0;
}
