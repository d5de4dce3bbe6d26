/* NVMe controllers at the ioctl boundary, for LD_PRELOAD. nvme.py writes the files that this reads.
 *
 * A controller is a regular file NAME with a folder NAME.d beside it. No admin command gets past this
 * library, so none can reach a real drive.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/nvme_ioctl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { GET_LOG = 0x02, IDENTIFY = 0x06, SELF_TEST = 0x14 };
enum { INVALID_OPCODE = 0x4001, INVALID_FIELD = 0x4002, IN_PROGRESS = 0x411D };
enum { SMART_BYTES = 512, LOG_BYTES = 564, IDENTIFY_BYTES = 4096, ENTRY_BYTES = 28 };

static int load(int folder, const char *name, void *into, size_t size) {
    int file = openat(folder, name, O_RDONLY);
    if (file < 0) return 0;
    ssize_t got = read(file, into, size);
    close(file);
    return got > 0;
}

static void store_log(int folder, const uint8_t *log) {
    int file = openat(folder, "log.draft", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (write(file, log, LOG_BYTES) == LOG_BYTES) renameat(folder, "log.draft", folder, "self-test-log");
    close(file);
}

/* The status, or negative errno, that a test ordered for this command. It does not return while "hang". */
static int fault(int folder, const char *command, uint32_t nsid) {
    char name[64];
    snprintf(name, sizeof name, "fault-%s", command);
    for (;;) {
        char text[64] = "";
        int code = 0;
        unsigned only_nsid = 0;
        if (!load(folder, name, text, sizeof text - 1)) return 0;
        if (sscanf(text, "%d %u", &code, &only_nsid) >= 1) return only_nsid && only_nsid != nsid ? 0 : code;
        sigset_t all; /* the real wait is uninterruptible; this is as near as user space gets */
        sigfillset(&all);
        sigprocmask(SIG_BLOCK, &all, NULL);
        usleep(200000);
    }
}

/* "plan" holds the percent that a test gains with each read of the log, and its result. */
static void read_plan(int folder, int *pace, int *result) {
    char text[64] = "";
    load(folder, "plan", text, sizeof text - 1);
    sscanf(text, "%d %d", pace, result);
}

static void advance(int folder) {
    uint8_t log[LOG_BYTES], smart[SMART_BYTES];
    int pace = 0, result = 0;
    read_plan(folder, &pace, &result);
    if (pace <= 0 || !load(folder, "self-test-log", log, sizeof log) || !log[0]) return;
    if (log[1] + pace < 100) {
        log[1] += pace;
    } else {
        uint8_t *entry = log + 4;
        load(folder, "smart", smart, sizeof smart);
        memmove(entry + ENTRY_BYTES, entry, 19 * ENTRY_BYTES);
        memset(entry, 0, ENTRY_BYTES);
        entry[0] = log[0] << 4 | result;
        memcpy(entry + 4, smart + 128, 8);
        log[0] = log[1] = 0;
    }
    store_log(folder, log);
}

static int start_test(int folder, uint32_t code) {
    uint8_t log[LOG_BYTES];
    int pace = 0, result = 0;
    if (!load(folder, "self-test-log", log, sizeof log)) return INVALID_OPCODE;
    if (code != 1 && code != 2) return INVALID_FIELD;
    if (log[0]) return IN_PROGRESS;
    read_plan(folder, &pace, &result);
    log[0] = code;
    log[1] = 0;
    if (pace >= 0) store_log(folder, log); /* below 0, it says yes and does nothing */
    return 0;
}

static int serve(int folder, const struct nvme_admin_cmd *command) {
    int log = command->opcode == GET_LOG ? command->cdw10 & 0xFF : 0;
    const char *name = command->opcode == IDENTIFY    ? "identify"
                       : command->opcode == SELF_TEST ? "start"
                       : log == 0x02                  ? "smart"
                       : log == 0x06                  ? "self-test-log"
                                                      : "other";
    int journal = openat(folder, "commands", O_WRONLY | O_CREAT | O_APPEND, 0644);
    dprintf(journal, "%s %u %u %u\n", name, command->nsid, command->cdw10, command->timeout_ms);
    close(journal);

    if (command->flags) return -EINVAL;
    int code = fault(folder, name, command->nsid);
    if (code) return code;
    if (command->opcode == SELF_TEST) return start_test(folder, command->cdw10);
    if (command->opcode == IDENTIFY) {
        if (command->nsid || command->cdw10 != 1 || command->data_len != IDENTIFY_BYTES) return INVALID_FIELD;
    } else if (command->opcode != GET_LOG) {
        return INVALID_OPCODE;
    } else if (command->nsid != 0xFFFFFFFF || ((command->cdw10 >> 16) + 1) * 4 != command->data_len) {
        return INVALID_FIELD;
    }
    if (log == 0x06) advance(folder);
    return load(folder, name, (void *)(uintptr_t)command->addr, command->data_len) ? 0 : INVALID_FIELD;
}

static int open_folder(int descriptor) {
    char link[64], path[PATH_MAX + 3];
    struct stat info;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX);
    if (length < 0 || fstat(descriptor, &info) || !S_ISREG(info.st_mode)) return -ENOTTY;
    strcpy(path + length, ".d");
    int folder = open(path, O_RDONLY | O_DIRECTORY);
    return folder < 0 ? -ENODEV : folder;
}

int ioctl(int descriptor, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (request != NVME_IOCTL_ADMIN_CMD) return syscall(SYS_ioctl, descriptor, request, argument);

    int folder = open_folder(descriptor);
    int code = folder < 0 ? folder : serve(folder, argument);
    if (folder >= 0) close(folder);
    if (code >= 0) return code;
    errno = -code;
    return -1;
}
