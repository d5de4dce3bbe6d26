/* A libcuda.so.1 whose GPUs are host memory and whose streams are threads. cuda.py drives it.
 * cuda.h renames functions by macro, so the exported names are those of the real driver. */
#define _GNU_SOURCE
#include <cuda.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define QUEUE 256
#define ENTER() do { int code = standin_fault(__func__, NULL); if (code) return code; } while (0)
#define NEED_CONTEXT() do { ENTER(); if (!current) return CUDA_ERROR_INVALID_CONTEXT; } while (0)

struct CUstream_st {
    struct { void (*run)(void *); void *argument; } queue[QUEUE];
    atomic_uint queued, done;
    pthread_mutex_t lock;
    pthread_cond_t work;
    unsigned flags;
};

static struct CUctx_st { int device; } context, *current;
static struct CUstream_st stream = {.lock = PTHREAD_MUTEX_INITIALIZER, .work = PTHREAD_COND_INITIALIZER};
static char addresses[16][32];
static int devices = -1;
static struct { CUdeviceptr start; size_t bytes; } allocations[8];
/* The GPU's own clock, which only its work advances. So timings do not depend on the host's load. */
static double clock_seconds;
struct CUevent_st { double at; };

static FILE *open_file(const char *name, const char *mode) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", getenv("CUDA_STANDIN"), name);
    return fopen(path, mode);
}

/* The action that the test has set for this call of `point`, with its number and text. */
static int find_fault(const char *point, int call, char *action, int *code, char *text) {
    FILE *file = open_file("faults", "r");
    char line[600], name[64];
    int rank, nth, found = 0;
    while (file && !found && fgets(line, sizeof line, file)) {
        *text = 0;
        found = sscanf(line, "%d %63s %d %15s %d %399[^\n]", &rank, name, &nth, action, code, text) >= 5 &&
                (rank < 0 || rank == atoi(getenv("LOCAL_RANK"))) && !strcmp(name, point) && (!nth || nth == call);
    }
    if (file) fclose(file);
    return found;
}

static int count_call(const char *point) {
    static struct { const char *point; int calls; } seen[64];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    int at = 0;
    pthread_mutex_lock(&lock);
    while (seen[at].point && strcmp(seen[at].point, point)) at++;
    seen[at].point = point;
    int calls = ++seen[at].calls;
    pthread_mutex_unlock(&lock);
    return calls;
}

/* Acts out a fault. Gives the code for the caller to return, or 0 to carry on. */
int standin_fault(const char *point, char *message) {
    char action[16], text[400];
    int code, call = count_call(point);
    if (!find_fault(point, call, action, &code, text)) return 0;
    FILE *log = open_file("reached", "a");
    fprintf(log, "%s\n", point);
    fclose(log);
    if (message) strcpy(message, text);
    if (*text && !message) fprintf(stderr, "%s\n", text);
    if (!strcmp(action, "signal")) raise(code);
    else if (!strcmp(action, "delay")) usleep(code * 1000);
    else if (!strcmp(action, "access")) code = access(text, F_OK);
    else if (!strcmp(action, "spin")) for (;;) {}
    else if (!strcmp(action, "sleep")) while (find_fault(point, call, action, &code, text)) poll(NULL, 0, 50);
    else if (!strcmp(action, "block")) {
        /* The parent of a vfork waits in state D, as a process does in a driver. */
        if (!vfork()) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            for (;;) pause();
        }
    } else return code;
    return 0;
}

/* Advances the clock by work that takes `seconds` at full speed. A fault at `point` gives a percentage. */
void standin_work(const char *point, double seconds) {
    int percent = standin_fault(point, NULL);
    clock_seconds += seconds * 100 / (percent ? percent : 100);
}

__attribute__((constructor)) static void loaded(void) {
    char name[64];
    snprintf(name, sizeof name, "process-%d", getpid());
    FILE *file = open_file(name, "w");
    for (char **variable = environ; *variable; variable++) fprintf(file, "%s%c", *variable, 0);
    fclose(file);
    standin_fault("load", NULL);
}

__attribute__((destructor)) static void unloaded(void) { standin_fault("unload", NULL); }

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS
    switch (error) {
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_ECC_UNCORRECTABLE);
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAME(CUDA_ERROR_LAUNCH_FAILED);
        NAME(CUDA_ERROR_SYSTEM_NOT_READY);
        NAME(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
        default: *name = NULL; return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDriverGetVersion(int *version) {
    int other = standin_fault("driver_version", NULL);
    *version = other ? other : CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    ENTER();
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    FILE *file = open_file("devices", "r");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char uuid[64];
    for (devices = 0; fscanf(file, "%31s %63s", addresses[devices], uuid) == 2;)
        devices += !visible || strstr(visible, uuid);
    fclose(file);
    return devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    *count = devices;
    return devices < 0 ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal < devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    snprintf(name, length, "%s", standin_fault("volta", NULL) ? "Tesla V100" : "NVIDIA H100");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    int volta = standin_fault("volta", NULL);
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = volta ? 80 : 132;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = volta ? 7 : 9;
    else return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *address, int length, CUdevice device) {
    snprintf(address, length, "%s", addresses[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *result, CUdevice device) {
    ENTER();
    context.device = device;
    *result = &context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER();
    return device == context.device ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuCtxSetCurrent(CUcontext wanted) {
    current = wanted;
    return !wanted || wanted == &context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

int standin_device(void) { return current ? current->device : -1; }

static void drain(void) {
    while (stream.done != stream.queued) usleep(200);
}

CUresult cuCtxSynchronize(void) {
    NEED_CONTEXT();
    drain();
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t bytes) {
    static int next;
    NEED_CONTEXT();
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    allocations[next].bytes = bytes;
    *pointer = allocations[next++].start = (CUdeviceptr)memory;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **pointer, size_t bytes) {
    NEED_CONTEXT();
    return (*pointer = malloc(bytes)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeHost(void *pointer) {
    NEED_CONTEXT();
    free(pointer);
    return CUDA_SUCCESS;
}

int standin_allocated(CUdeviceptr pointer, size_t bytes) {
    for (int at = 0; at < 8; at++)
        if (pointer >= allocations[at].start && pointer + bytes <= allocations[at].start + allocations[at].bytes)
            return 1;
    return 0;
}

CUresult cuMemFree(CUdeviceptr pointer) {
    NEED_CONTEXT();
    return standin_allocated(pointer, 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemsetD32(CUdeviceptr pointer, unsigned value, size_t elements) {
    NEED_CONTEXT();
    if (!standin_allocated(pointer, 4 * elements)) return CUDA_ERROR_INVALID_VALUE;
    while (elements) ((unsigned *)pointer)[--elements] = value;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    NEED_CONTEXT();
    if (!standin_allocated(to, bytes)) return CUDA_ERROR_INVALID_VALUE;
    memcpy((void *)to, from, bytes);
    standin_work("to_gpu_speed", bytes / 50e9);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    NEED_CONTEXT();
    if (!standin_allocated(to, bytes) || !standin_allocated(from, bytes)) return CUDA_ERROR_INVALID_VALUE;
    if (to < from + bytes && from < to + bytes) return CUDA_ERROR_INVALID_VALUE;
    memcpy((void *)to, (void *)from, bytes);
    standin_work("memory_speed", 2 * bytes / 3e12);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    NEED_CONTEXT();
    if (!standin_allocated(from, bytes)) return CUDA_ERROR_INVALID_VALUE;
    if (stream.flags != CU_STREAM_NON_BLOCKING) drain();
    memcpy(to, (void *)from, bytes);
    standin_work("to_host_speed", bytes / 40e9);
    if (standin_fault("flip_read", NULL)) ((char *)to)[bytes - 4] ^= 1;
    if (standin_fault("stale_read", NULL)) memset(to, 0xff, bytes);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEED_CONTEXT();
    *event = calloc(1, sizeof **event);
    return flags == CU_EVENT_DEFAULT ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventRecord(CUevent event, CUstream on) {
    event->at = clock_seconds;
    return on ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    NEED_CONTEXT();
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    *milliseconds = (end->at - start->at) * 1000;
    return CUDA_SUCCESS;
}

static void *work(void *unused) {
    for (;; stream.done++) {
        pthread_mutex_lock(&stream.lock);
        while (stream.done == stream.queued) pthread_cond_wait(&stream.work, &stream.lock);
        pthread_mutex_unlock(&stream.lock);
        stream.queue[stream.done % QUEUE].run(stream.queue[stream.done % QUEUE].argument);
    }
    return unused;
}

CUresult cuStreamCreate(CUstream *result, unsigned flags) {
    NEED_CONTEXT();
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, work, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    stream.flags = flags;
    *result = &stream;
    return CUDA_SUCCESS;
}

/* How nccl.c launches a kernel. */
void standin_enqueue(CUstream on, void (*run)(void *), void *argument) {
    pthread_mutex_lock(&on->lock);
    on->queue[on->queued % QUEUE].run = run;
    on->queue[on->queued % QUEUE].argument = argument;
    on->queued++;
    pthread_cond_signal(&on->work);
    pthread_mutex_unlock(&on->lock);
}

CUresult cuStreamQuery(CUstream which) {
    NEED_CONTEXT();
    return which->done == which->queued ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamDestroy(CUstream which) {
    NEED_CONTEXT();
    return which == &stream ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
