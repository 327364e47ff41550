/* Stands in for NVIDIA's driver: built once as libnvidia-ml.so.1 and once as libcuda.so.1.
 *
 *   FAKE_GPUS=8192,4096    each GPU's memory in MiB      FAKE_GPUS_USED=0,3000    memory that others hold
 *   FAKE_GPUS_CPUS=1,2     each GPU's CPU mask (0: NVML does not know)
 *   FAKE_CUDA_LOG=FILE     cuInit appends its process id and CUDA_VISIBLE_DEVICES
 *   FAKE_CUDA_FIRST=N      every context lands on GPU N, whatever is visible
 *   FAKE_GPUS_LEDGER=DIR   holds a file GPU-PID-MIB for each pool, whose memory is free two seconds after its process
 *
 * GPU n has the UUID GPU-00000000-0000-0000-0000-00000000000n. MIG-...n is a quarter of it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, MIG = 1000, CUDA_NOT_SUPPORTED = 801 };
typedef intptr_t Handle; /* the index plus one, plus MIG for a slice */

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

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *n) { *n = count(); return 0; }
int nvmlDeviceGetIndex(Handle gpu, unsigned *index) { *index = index_of(gpu); return 0; }
int nvmlDeviceIsMigDeviceHandle(Handle gpu, unsigned *is) { *is = gpu > MIG; return 0; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle gpu, Handle *parent) { *parent = gpu % MIG; return 0; }
int nvmlDeviceGetMigMode(Handle gpu, unsigned *now, unsigned *next) { return NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses_v2(Handle gpu, unsigned *n, void *list) { *n = 0; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *n, void *list) { *n = 0; return 0; }
int nvmlDeviceGetUtilizationRates(Handle gpu, unsigned *rates) { rates[0] = rates[1] = 3; return 0; }
int nvmlDeviceGetName(Handle gpu, char *name, unsigned size) { snprintf(name, size, "Fake GPU"); return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) {
    *gpu = index + 1;
    return index < (unsigned)count() ? 0 : INVALID;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *gpu) {
    *gpu = atoi(strrchr(uuid, '-') + 1) + 1 + (uuid[0] == 'M' ? MIG : 0);
    return index_of(*gpu) < count() ? 0 : NOT_FOUND;
}

int nvmlDeviceGetUUID(Handle gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "%s-00000000-0000-0000-0000-%012d", gpu > MIG ? "MIG" : "GPU", index_of(gpu));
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

int nvmlDeviceGetMemoryInfo(Handle gpu, unsigned long long *memory) {
    memory[0] = (entry("FAKE_GPUS", index_of(gpu)) << 20) / (gpu > MIG ? 4 : 1);
    memory[2] = (entry("FAKE_GPUS_USED", index_of(gpu)) + in_pools(index_of(gpu))) << 20;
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
int cuDevicePrimaryCtxRetain(void **made, int device) { *made = &context; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuCtxGetCurrent(void **found) { *found = current; return 0; }
int cuCtxSetCurrent(void *chosen) { current = chosen; return 0; }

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
