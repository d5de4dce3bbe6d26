/* A libnccl.so.2 that really sums across processes, through a shared file, on the streams of cuda.c. */
#define _GNU_SOURCE
/* The real nccl.h wants only these types from the CUDA runtime, whose headers need the whole toolkit. */
#define __CUDA_RUNTIME_H__
#define __CUDA_FP16_H__
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;

#include <stddef.h>

#include <dlfcn.h>
#include <fcntl.h>
#include <nccl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_RANKS 16
#define SLOT (1 << 18)
#define CUDA(type, name) ((type)dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))
#define ENTER() do { int code = fault(__func__); if (code) return code; } while (0)

struct ncclComm {
    int rank, ranks, file;
    _Atomic ncclResult_t error;
    struct shared {
        atomic_uint barriers[MAX_RANKS];
        atomic_int users[MAX_RANKS]; /* of each device */
        float slots[MAX_RANKS][SLOT], sum[SLOT];
    } *shared;
};
struct operation { ncclComm_t comm; float *send, *receive; size_t count; };

static char last_error[400];

static int fault(const char *point) {
    char text[400] = "";
    int code = CUDA(int (*)(const char *, char *), "standin_fault")(point, text);
    if (*text) printf("node:1:1 [0] NCCL WARN %s\n", strcpy(last_error, text));
    return code;
}

static int is_set(const char *variable, const char *value) {
    return getenv(variable) && !strcmp(getenv(variable), value);
}

/* Each rank holds a lock on one byte of the file for as long as it lives. */
static int alive(ncclComm_t comm, int rank) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = rank, .l_len = 1};
    return !comm->shared->barriers[rank] || fcntl(comm->file, F_GETLK, &lock) || lock.l_type != F_UNLCK;
}

static ncclResult_t barrier(ncclComm_t comm) {
    unsigned mine = ++comm->shared->barriers[comm->rank];
    for (int rank = 0, nap = 50; rank < comm->ranks && !comm->error; rank++)
        while (comm->shared->barriers[rank] < mine && !comm->error) {
            if (!alive(comm, rank) && comm->shared->barriers[rank] < mine) comm->error = ncclRemoteError;
            usleep(nap < 20000 ? nap += nap / 2 : nap);
        }
    return comm->error;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    switch (result) {
        case ncclUnhandledCudaError: return "unhandled cuda error (run with NCCL_DEBUG=INFO for details)";
        case ncclSystemError: return "unhandled system error (run with NCCL_DEBUG=INFO for details)";
        case ncclInvalidArgument: return "invalid argument (run with NCCL_DEBUG=WARN for details)";
        case ncclInvalidUsage: return "invalid usage (run with NCCL_DEBUG=WARN for details)";
        case ncclRemoteError: return "remote process exited or there was a network error";
        default: return "unknown result code";
    }
}

const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

/* The id starts with zero bytes and is used to its end, so it must travel whole and not as a string. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    ENTER();
    memset(id, 0, sizeof *id);
    snprintf(id->internal + sizeof *id - 16, 16, "%015d", getpid());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *result, int ranks, ncclUniqueId id, int rank) {
    ENTER();
    char path[512];
    int device = CUDA(int (*)(void), "standin_device")();
    if (device < 0 || ranks > MAX_RANKS || rank >= ranks) return ncclInvalidArgument;
    snprintf(path, sizeof path, "%s/comm-%s", getenv("CUDA_STANDIN"), id.internal + sizeof id - 16);
    ncclComm_t comm = *result = calloc(1, sizeof *comm);
    *comm = (struct ncclComm){rank, ranks, open(path, O_RDWR | O_CREAT, 0600)};
    struct flock lock = {.l_type = F_WRLCK, .l_start = rank, .l_len = 1};
    if (ftruncate(comm->file, sizeof *comm->shared) || fcntl(comm->file, F_SETLK, &lock)) return ncclSystemError;
    comm->shared = mmap(NULL, sizeof *comm->shared, PROT_READ | PROT_WRITE, MAP_SHARED, comm->file, 0);
    if (comm->shared->users[device]++) return ncclInvalidUsage;
    ncclResult_t outcome = barrier(comm);
    unlink(path);
    if (is_set("NCCL_DEBUG", "INFO"))
        printf("node:1:1 [0] NCCL INFO comm %p rank %d nRanks %d MNNVL %d\n", (void *)comm, rank, ranks,
               is_set("NCCL_MNNVL_ENABLE", "1") && !fault("no_fabric"));
    CUDA(int (*)(void *), "cuCtxSetCurrent")(NULL); /* as the real one may */
    return outcome;
}

static void reduce(void *argument) {
    struct operation op = *(struct operation *)argument;
    ncclComm_t comm = op.comm;
    struct shared *shared = comm->shared;
    free(argument);
    int code = fault("kernel"), withhold = fault("withhold");
    if (code) comm->error = code;
    if (fault("spoil_input")) op.send[op.count / 2] += 1;
    for (size_t start = 0; start < op.count; start += SLOT) {
        size_t count = op.count - start < SLOT ? op.count - start : SLOT;
        memcpy(shared->slots[comm->rank], op.send + start, 4 * count);
        if (withhold) memset(shared->slots[comm->rank], 0, 4 * count);
        if (barrier(comm)) return;
        for (size_t at = count * comm->rank / comm->ranks; at < count * (comm->rank + 1) / comm->ranks; at++) {
            float sum = 0;
            for (int rank = 0; rank < comm->ranks; rank++) sum += shared->slots[rank][at];
            shared->sum[at] = sum;
        }
        if (barrier(comm)) return;
        if (!fault("drop_output")) memcpy(op.receive + start, shared->sum, 4 * count);
    }
    if (fault("spoil_output")) op.receive[op.count - 1] += 1;
    if (fault("shift_output")) memmove(op.receive, op.receive + op.count / 2, 2 * op.count);
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    ENTER();
    if (type != ncclFloat32 || op != ncclSum) return ncclInvalidArgument;
    struct operation *operation = malloc(sizeof *operation);
    *operation = (struct operation){comm, (float *)send, receive, count};
    CUDA(void (*)(cudaStream_t, void (*)(void *), void *), "standin_enqueue")(stream, reduce, operation);
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    *error = comm->error;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ENTER();
    return barrier(comm);
}
