/* A libnccl.so.2 that really moves data between processes, through a shared file, on the streams of cuda.c.
 * Each folder CUDA_STANDIN is a node. Its choice of transport and its log follow NCCL 2.30: init.cc, mnnvl.cc,
 * plugin/net.cc and transport/{net,p2p}.cc. */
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
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MAX_RANKS 24
#define SLOT (1 << 18)
#define CUDA(type, name) ((type)dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))
#define ENTER() do { int code = fault(__func__); if (code) return code; } while (0)

struct ncclComm {
    int rank, ranks, file, nics, mb_per_second, mnnvl, uses_network, connected[MAX_RANKS];
    const char *network;
    double due; /* when the last operation may end */
    _Atomic ncclResult_t error;
    struct shared {
        atomic_uint barriers[MAX_RANKS];
        struct peer { char host[200]; int device, clique; } peers[MAX_RANKS];
        float slots[MAX_RANKS][SLOT], sum[SLOT];
    } *shared;
};
struct operation { ncclComm_t comm; float *send, *receive; size_t count; double queued; };
struct exchange { struct operation op; float *send[MAX_RANKS], *receive[MAX_RANKS]; };

static char last_error[400];
static struct { int depth; struct exchange posted; cudaStream_t stream; } group;

static void say(const char *level, const char *format, ...) {
    static FILE *log;
    const char *name = getenv("NCCL_DEBUG_FILE"), *wanted = getenv("NCCL_DEBUG");
    if (!strcmp(level, "INFO") && !(wanted && !strcmp(wanted, "INFO"))) return;
    if (!log) log = name && *name ? fopen(name, "w") : stdout;
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!strcmp(level, "WARN")) strcpy(last_error, text);
    fprintf(log, "node:1:1 [0] NCCL %s %s\n", level, text);
    fflush(log);
}

static int fault(const char *point) {
    char text[400] = "";
    int code = CUDA(int (*)(const char *, char *), "standin_fault")(point, text);
    if (*text) say("WARN", "%s", text);
    return code;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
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

/* The id says where its maker listens. It starts with zero bytes and is used to its end, so it must travel
 * whole and not as a string. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    ENTER();
    char path[512];
    int length = snprintf(path, sizeof path, "%s/comm-%d", getenv("CUDA_STANDIN"), getpid());
    if (length >= sizeof *id) return ncclSystemError;
    memset(id, 0, sizeof *id);
    memcpy(id->internal + sizeof *id - length, path, length);
    return ncclSuccess;
}

/* The node's clique, NICs and speed come from the file `network`. Gives the clique; 0 is none. */
static int read_network(ncclComm_t comm) {
    char path[512];
    int clique = comm->nics = 1;
    snprintf(path, sizeof path, "%s/network", getenv("CUDA_STANDIN"));
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%d %d %d", &clique, &comm->nics, &comm->mb_per_second) != 3) abort();
    if (file) fclose(file);
    return fault("no_fabric") ? 0 : clique;
}

/* Without a usable NIC it falls back to sockets, unless NCCL_NET says otherwise. */
static ncclResult_t choose_network(ncclComm_t comm) {
    int verbs = comm->nics && !is_set("NCCL_IB_DISABLE", "1") && !is_set("NCCL_NET", "Socket");
    if (!verbs && is_set("NCCL_NET", "IB")) {
        say("WARN", "Failed to initialize any NET plugin");
        return ncclInvalidUsage;
    }
    char list[300] = "";
    for (int nic = 0; nic < comm->nics; nic++) sprintf(list + strlen(list), " [%d]mlx5_%d:1/IB", nic, nic);
    if (verbs) say("INFO", "NET/IB : Using%s [RO]; OOB eth0:127.0.0.1<0>", list);
    say("INFO", "Using network %s", comm->network = verbs ? "IB" : "Socket");
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *result, int ranks, ncclUniqueId id, int rank) {
    ENTER();
    char whole[sizeof id + 1] = "", *path = whole;
    int device = CUDA(int (*)(void), "standin_device")();
    if (device < 0 || ranks > MAX_RANKS || rank >= ranks) return ncclInvalidArgument;
    memcpy(whole, &id, sizeof id);
    while (!*path && path < whole + sizeof id) path++;
    ncclComm_t comm = *result = calloc(1, sizeof *comm);
    *comm = (struct ncclComm){rank, ranks, open(path, O_RDWR | O_CREAT, 0600)};
    int clique = read_network(comm);
    if (choose_network(comm)) return ncclInvalidUsage;
    struct flock lock = {.l_type = F_WRLCK, .l_start = rank, .l_len = 1};
    if (ftruncate(comm->file, sizeof *comm->shared) || fcntl(comm->file, F_SETLK, &lock)) return ncclSystemError;
    comm->shared = mmap(NULL, sizeof *comm->shared, PROT_READ | PROT_WRITE, MAP_SHARED, comm->file, 0);
    struct peer *peers = comm->shared->peers, *own = &peers[rank];
    *own = (struct peer){.device = device, .clique = clique};
    snprintf(own->host, sizeof own->host, "%s", getenv("CUDA_STANDIN"));
    ncclResult_t outcome = barrier(comm);
    unlink(path);
    int spans_nodes = 0, all_in_fabric = 1;
    for (int peer = 0; peer < ranks && !outcome; peer++) {
        int same_host = !strcmp(peers[peer].host, own->host);
        if (peer != rank && same_host && peers[peer].device == device) return ncclInvalidUsage;
        spans_nodes |= !same_host;
        all_in_fabric &= peers[peer].clique != 0;
    }
    int wanted = is_set("NCCL_MNNVL_ENABLE", "1") || (spans_nodes && !is_set("NCCL_MNNVL_ENABLE", "0"));
    comm->mnnvl = wanted && all_in_fabric;
    say("INFO", "comm %p rank %d nRanks %d MNNVL %d", (void *)comm, rank, ranks, comm->mnnvl);
    CUDA(int (*)(void *), "cuCtxSetCurrent")(NULL); /* as the real one may */
    return outcome;
}

/* Connections are made by the first operation that needs them. */
static void connect_to(ncclComm_t comm, int rank) {
    struct peer *own = &comm->shared->peers[comm->rank], *peer = &comm->shared->peers[rank];
    if (rank == comm->rank || comm->connected[rank]++) return;
    char ends[64];
    snprintf(ends, sizeof ends, "Channel 00/0 : %d[%d] -> %d[%d]", comm->rank, own->device, rank, peer->device);
    if (!strcmp(own->host, peer->host) || (comm->mnnvl && own->clique == peer->clique)) {
        say("INFO", "%s via P2P/%s", ends, comm->mnnvl ? "MNNVL" : "CUMEM");
    } else {
        comm->uses_network = 1;
        say("INFO", "%s [send] via NET/%s/%d", ends, comm->network, comm->nics ? own->device % comm->nics : 0);
    }
}

/* Hold an operation to the node's speed. Those queued together catch up after a delay, so that a busy host
 * changes the timing little. The faults `nic` and `nic_speed` strike only a rank that uses the network. */
static void travel(struct operation op, double bus_bytes) {
    ncclComm_t comm = op.comm;
    int code = comm->uses_network ? fault("nic") : 0;
    if (code) comm->error = code;
    if (!comm->mb_per_second) return;
    int percent = fault("link_speed");
    if (!percent && comm->uses_network) percent = fault("nic_speed");
    if (comm->due < op.queued) comm->due = op.queued;
    comm->due += bus_bytes / comm->mb_per_second / 1e6 * 100 / (percent ? percent : 100);
    double left = comm->due - now();
    if (left > 0) usleep(left * 1e6);
}

static void reduce(void *argument) {
    struct operation op = *(struct operation *)argument;
    ncclComm_t comm = op.comm;
    struct shared *shared = comm->shared;
    free(argument);
    travel(op, 8.0 * op.count * (comm->ranks - 1) / comm->ranks);
    int code = fault("kernel"), withhold = fault("withhold");
    if (code) comm->error = code;
    if (fault("spoil_input")) op.send[op.count / 2] += 1;
    for (size_t start = 0; start < op.count; start += SLOT) {
        size_t count = op.count - start < SLOT ? op.count - start : SLOT;
        memcpy(shared->slots[comm->rank], op.send + start, 4 * count);
        if (withhold) memset(shared->slots[comm->rank], 0, 4 * count);
        if (fault("spoil_sent")) shared->slots[comm->rank][count / 2] += 1;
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
    *operation = (struct operation){comm, (float *)send, receive, count, now()};
    connect_to(comm, (comm->rank + 1) % comm->ranks);
    connect_to(comm, (comm->rank + comm->ranks - 1) % comm->ranks);
    CUDA(void (*)(cudaStream_t, void (*)(void *), void *), "standin_enqueue")(stream, reduce, operation);
    return ncclSuccess;
}

static void exchange(void *argument) {
    struct exchange posted = *(struct exchange *)argument;
    struct operation op = posted.op;
    ncclComm_t comm = op.comm;
    free(argument);
    travel(op, 4.0 * op.count * (comm->ranks - 1));
    int code = fault("kernel"), spoils = fault("spoil_sent");
    if (code) comm->error = code;
    size_t room = SLOT / comm->ranks;
    for (size_t start = 0; start < op.count; start += room) {
        size_t count = op.count - start < room ? op.count - start : room;
        for (int peer = 0; peer < comm->ranks; peer++) {
            float *slot = comm->shared->slots[comm->rank] + peer * room;
            memcpy(slot, posted.send[peer] + start, 4 * count);
            if (spoils && peer != comm->rank) slot[count / 2] += 1;
        }
        if (barrier(comm)) return;
        for (int peer = 0; peer < comm->ranks; peer++)
            memcpy(posted.receive[peer] + start, comm->shared->slots[peer] + comm->rank * room, 4 * count);
        if (barrier(comm)) return;
    }
    if (fault("spoil_output"))
        for (int peer = 0; peer < comm->ranks; peer++) posted.receive[peer][op.count - 1] += 1;
}

ncclResult_t ncclGroupStart(void) {
    if (!group.depth++) group.posted = (struct exchange){};
    return ncclSuccess;
}

/* Outside a group, a send and a receive between the same two ranks would wait for each other for ever. */
static ncclResult_t post(float **list, const void *buffer, size_t count, ncclDataType_t type, int peer,
                         ncclComm_t comm, cudaStream_t stream) {
    if (type != ncclFloat32 || peer < 0 || peer >= comm->ranks) return ncclInvalidArgument;
    if (!CUDA(int (*)(const void *, size_t), "standin_allocated")(buffer, 4 * count)) return ncclInvalidArgument;
    if (!group.depth || list[peer] || (group.posted.op.comm && group.posted.op.count != count)) return ncclInvalidUsage;
    list[peer] = (float *)buffer;
    group.posted.op = (struct operation){comm, .count = count, .queued = now()};
    group.stream = stream;
    connect_to(comm, peer);
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return post(group.posted.send, send, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void *receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return post(group.posted.receive, receive, count, type, peer, comm, stream);
}

/* Nothing is queued before the outermost group ends. Only a whole all-to-all is understood. */
ncclResult_t ncclGroupEnd(void) {
    ENTER();
    if (!group.depth) return ncclInvalidUsage;
    if (--group.depth || !group.posted.op.comm) return ncclSuccess;
    for (int peer = 0; peer < group.posted.op.comm->ranks; peer++)
        if (!group.posted.send[peer] || !group.posted.receive[peer]) return ncclInvalidUsage;
    struct exchange *posted = malloc(sizeof *posted);
    *posted = group.posted;
    CUDA(void (*)(cudaStream_t, void (*)(void *), void *), "standin_enqueue")(group.stream, exchange, posted);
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
