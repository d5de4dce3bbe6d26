/* A stand-in for libnvidia-ml.so.1. It answers from the file `gpus` beside the name that it was loaded by,
 * which nvml.py writes: lines of `GPU KEY VALUE`, where GPU -1 is the driver. A key that is absent is
 * "not supported". DRIVER is the release to mimic: an older one lacks symbols, structs and fields. */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <libgen.h>
#include <nvml.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define MAX_GPUS 80
#define MAX_KEYS 96

struct nvmlDevice_st {
    int count;
    const char *keys[MAX_KEYS], *values[MAX_KEYS];
};

static struct nvmlDevice_st driver, gpus[MAX_GPUS];
static int initialised;

static FILE *open_beside(const char *name, const char *mode) {
    Dl_info self;
    char folder[2048], path[4096];
    dladdr(&driver, &self);
    snprintf(folder, sizeof folder, "%s", self.dli_fname);
    snprintf(path, sizeof path, "%s/%s", dirname(folder), name);
    return fopen(path, mode);
}

static void load(void) {
    static char text[1 << 18];
    FILE *file = open_beside("gpus", "r");
    if (!file) _exit(1); /* the test is over */
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    driver.count = 0;
    for (int i = 0; i < MAX_GPUS; i++) gpus[i].count = 0;
    for (char *rest = text, *line; (line = strsep(&rest, "\n")) && *line;) {
        int index = atoi(strsep(&line, " "));
        nvmlDevice_t gpu = index < 0 ? &driver : &gpus[index];
        gpu->keys[gpu->count] = strsep(&line, " ");
        gpu->values[gpu->count++] = line;
    }
}

static const char *text(nvmlDevice_t gpu, const char *key) {
    for (int i = 0; i < gpu->count; i++)
        if (!strcmp(gpu->keys[i], key)) return gpu->values[i];
    return NULL;
}

static long long number(nvmlDevice_t gpu, const char *key) {
    return text(gpu, key) ? atoll(text(gpu, key)) : 0;
}

static int names(nvmlDevice_t gpu, const char *key, const char *function) {
    return text(gpu, key) && strstr(function, text(gpu, key));
}

/* Acts out the faults that the test put on this function. */
static nvmlReturn_t enter(nvmlDevice_t gpu, const char *function) {
    while (names(gpu, "hang", function)) {
        usleep(50000);
        load();
    }
    if (text(gpu, "delay_ms")) usleep(1000 * number(gpu, "delay_ms"));
    if (names(gpu, "slow", function)) usleep(1000 * number(gpu, "slow_ms"));
    if (names(gpu, "segfault", function)) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        raise(SIGSEGV);
    }
    if (!initialised) return NVML_ERROR_UNINITIALIZED;
    return names(gpu, "error_in", function) ? number(gpu, "error") : NVML_SUCCESS;
}

#define ENTER(gpu) do { nvmlReturn_t code = enter(gpu, __func__); if (code) return code; } while (0)
#define NEED(key) do { ENTER(gpu); if (!text(gpu, key)) return NVML_ERROR_NOT_SUPPORTED; } while (0)
#define VERSION(given, wanted) if ((given) != (wanted)) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH
#define NUMBER(function, type, key) \
    nvmlReturn_t function(nvmlDevice_t gpu, type *out) { NEED(key); *out = number(gpu, key); return 0; }
#define TEXT(function, key) \
    nvmlReturn_t function(nvmlDevice_t gpu, char *out, unsigned size) { \
        NEED(key); snprintf(out, size, "%s", text(gpu, key)); return 0; }
#define MODE(function, type, key) \
    nvmlReturn_t function(nvmlDevice_t gpu, type *current, type *pending) { \
        NEED(key); *current = *pending = number(gpu, key); return 0; }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    load();
    FILE *log = open_beside("clients", "a");
    if (log) {
        fprintf(log, "%d\n", getpid());
        fclose(log);
    }
    initialised = 1;
    return enter(&driver, __func__);
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlShutdown(void) { return initialised = 0; }
const char *nvmlErrorString(nvmlReturn_t code) { return "Stand-in Error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) {
    ENTER(&driver);
    if (text(&driver, "version")) snprintf(out, size, "%s", text(&driver, "version"));
    else snprintf(out, size, "%d.65.06", DRIVER);
    return 0;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(&driver);
    *count = 0;
    for (int i = 0; i < MAX_GPUS; i++) *count += gpus[i].count > 0;
    return 0;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    for (nvmlDevice_t gpu = gpus; gpu < gpus + MAX_GPUS; gpu++)
        if (gpu->count && number(gpu, "index") == index) return enter(*out = gpu, __func__);
    return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *out) {
    for (nvmlDevice_t gpu = gpus; gpu < gpus + MAX_GPUS; gpu++)
        if (gpu->count && !strcasecmp(text(gpu, "address"), address)) return enter(*out = gpu, __func__);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t gpu, nvmlPciInfo_t *out) {
    NEED("address");
    sscanf(text(gpu, "address"), "%x:%x:%x", &out->domain, &out->bus, &out->device);
    snprintf(out->busId, sizeof out->busId, NVML_DEVICE_PCI_BUS_ID_FMT, NVML_DEVICE_PCI_BUS_ID_FMT_ARGS(out));
    return 0;
}

TEXT(nvmlDeviceGetUUID, "uuid")
TEXT(nvmlDeviceGetSerial, "serial")
TEXT(nvmlDeviceGetName, "name")
TEXT(nvmlDeviceGetVbiosVersion, "vbios")
TEXT(nvmlDeviceGetBoardPartNumber, "part_number")
MODE(nvmlDeviceGetMigMode, unsigned, "mig")
MODE(nvmlDeviceGetEccMode, nvmlEnableState_t, "ecc")
NUMBER(nvmlDeviceGetDefaultEccMode, nvmlEnableState_t, "default_ecc")
NUMBER(nvmlDeviceGetIndex, unsigned, "index")
NUMBER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, "pcie_width")
NUMBER(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, "pcie_generation")
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, unsigned, "max_pcie_width")
NUMBER(nvmlDeviceGetMaxPcieLinkGeneration, unsigned, "max_pcie_generation")
NUMBER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "power_limit_milliwatts")
NUMBER(nvmlDeviceGetPerformanceState, nvmlPstates_t, "performance_state")
NUMBER(nvmlDeviceGetCurrentClocksThrottleReasons, unsigned long long, "clock_events")
NUMBER(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "retirement_pending")

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t gpu, nvmlUtilization_t *out) {
    NEED("utilization_percent");
    *out = (nvmlUtilization_t){.gpu = number(gpu, "utilization_percent")};
    return number(gpu, "mig") ? NVML_ERROR_NOT_SUPPORTED : 0;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t gpu, nvmlTemperatureSensors_t sensor, unsigned *out) {
    NEED("temperature");
    *out = number(gpu, "temperature");
    return sensor == NVML_TEMPERATURE_GPU ? 0 : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetTemperatureThreshold(nvmlDevice_t gpu, nvmlTemperatureThresholds_t kind, unsigned *out) {
    const char *key = kind == NVML_TEMPERATURE_THRESHOLD_SLOWDOWN  ? "slowdown_temperature"
                      : kind == NVML_TEMPERATURE_THRESHOLD_GPU_MAX ? "max_temperature"
                      : kind == NVML_TEMPERATURE_THRESHOLD_MEM_MAX ? "max_memory_temperature" : "";
    NEED(key);
    *out = number(gpu, key);
    return 0;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(
    nvmlDevice_t gpu, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter, unsigned long long *out) {
    const char *key = type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "corrected"
                      : counter == NVML_VOLATILE_ECC ? "uncorrected" : "uncorrected_lifetime";
    NEED(key);
    *out = number(gpu, key);
    return number(gpu, "ecc") ? 0 : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(
    nvmlDevice_t gpu, unsigned *correctable, unsigned *uncorrectable, unsigned *pending, unsigned *failed) {
    NEED("remap_pending");
    if (number(gpu, "mig")) return NVML_ERROR_NOT_SUPPORTED;
    *correctable = number(gpu, "remapped_correctable");
    *uncorrectable = number(gpu, "remapped_uncorrectable");
    *pending = number(gpu, "remap_pending");
    *failed = number(gpu, "remap_failed");
    return 0;
}

nvmlReturn_t nvmlDeviceGetRowRemapperHistogram(nvmlDevice_t gpu, nvmlRowRemapperHistogramValues_t *out) {
    NEED("banks_max");
    *out = (nvmlRowRemapperHistogramValues_t){.max = number(gpu, "banks_max"), .none = number(gpu, "banks_none")};
    return 0;
}

nvmlReturn_t nvmlDeviceGetRetiredPages(
    nvmlDevice_t gpu, nvmlPageRetirementCause_t cause, unsigned *count, unsigned long long *pages) {
    NEED("retirement_pending");
    unsigned room = *count;
    int double_bit = cause == NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR;
    *count = number(gpu, double_bit ? "retired_double_bit" : "retired_single_bit");
    if (room < *count) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) pages[i] = 4096ULL * i;
    return 0;
}

/* "cuda" stands for the living processes that have loaded the stand-in for CUDA. */
static const char *pids(const char *written) {
    static char living[4096];
    char pattern[512];
    glob_t found = {0};
    if (strncmp(written, "cuda", 4)) return written;
    snprintf(pattern, sizeof pattern, "%s/process-*", getenv("CUDA_STANDIN"));
    glob(pattern, 0, NULL, &found);
    size_t length = *living = 0;
    for (size_t i = 0; i < found.gl_pathc && length < sizeof living - 16; i++) {
        int pid = atoi(strrchr(found.gl_pathv[i], '-') + 1);
        if (!kill(pid, 0) || errno == EPERM) length += sprintf(living + length, "%d ", pid);
    }
    globfree(&found);
    return living;
}

#define PROCESSES(function, type) \
    nvmlReturn_t function(nvmlDevice_t gpu, unsigned *count, type *out) { \
        NEED("pids"); \
        unsigned room = *count, pid; \
        char *rest = (char *)pids(text(gpu, "pids")); \
        for (*count = 0; (pid = strtoul(rest, &rest, 10)); ++*count) \
            if (*count < room) out[*count] = (type){.pid = pid, .usedGpuMemory = 1 << 30}; \
        return room < *count ? NVML_ERROR_INSUFFICIENT_SIZE : 0; }
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, nvmlProcessInfo_v2_t)

/* `links` has a digit for each link: its NVML_NVLINK_STATE. */
static nvmlReturn_t link_state(nvmlDevice_t gpu, unsigned link, unsigned *state) {
    if (!text(gpu, "links")) return NVML_ERROR_NOT_SUPPORTED;
    if (link >= strlen(text(gpu, "links"))) return NVML_ERROR_INVALID_ARGUMENT;
    *state = text(gpu, "links")[link] - '0';
    return *state > NVML_NVLINK_STATE_ACTIVE_TRAFFIC_DISABLED ? NVML_ERROR_UNKNOWN : 0;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t gpu, unsigned link, nvmlEnableState_t *active) {
    ENTER(gpu);
    unsigned state = 0;
    nvmlReturn_t code = link_state(gpu, link, &state);
    *active = state == NVML_NVLINK_STATE_ACTIVE;
    return code;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t gpu, unsigned link, nvmlIntNvLinkDeviceType_t *out) {
    NEED("linked_to");
    unsigned state = 0;
    *out = strcmp(text(gpu, "linked_to"), "gpu") ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU;
    return link_state(gpu, link, &state);
}

static const char *field_key(nvmlDevice_t gpu, unsigned id) {
    int remaps = !number(gpu, "mig");
    switch (id) {
    case NVML_FI_DEV_MEMORY_TEMP: return "memory_temperature";
    case NVML_FI_DEV_PCIE_REPLAY_COUNTER: return "pcie_replays";
    case NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: return DRIVER >= 565 ? "recovery_action" : "";
    case NVML_FI_DEV_RESET_STATUS: return DRIVER >= 550 ? "reset_required" : "";
    case NVML_FI_DEV_DRAIN_AND_RESET_STATUS: return DRIVER >= 550 ? "drain_and_reset" : "";
    case NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT: return DRIVER >= 535 ? "slowdown_margin" : "";
    case NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN: return DRIVER >= 580 ? "software_thermal_ns" : "";
    case NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN: return DRIVER >= 580 ? "hardware_thermal_ns" : "";
    case NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN: return DRIVER >= 580 ? "power_brake_ns" : "";
    case NVML_FI_DEV_REMAPPED_COR: return remaps ? "remapped_correctable" : "";
    case NVML_FI_DEV_REMAPPED_UNC: return remaps ? "remapped_uncorrectable" : "";
    case NVML_FI_DEV_REMAPPED_PENDING: return remaps ? "remap_pending" : "";
    case NVML_FI_DEV_REMAPPED_FAILURE: return remaps ? "remap_failed" : "";
    default: return "";
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t gpu, int count, nvmlFieldValue_t *fields) {
    ENTER(gpu);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        const char *key = field_key(gpu, field->fieldId);
        field->value.ullVal = -1; /* rubbish, for a caller that ignores nvmlReturn or valueType */
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->nvmlReturn = text(gpu, key) ? 0 : NVML_ERROR_NOT_SUPPORTED;
        if (!field->nvmlReturn) field->value.uiVal = number(gpu, key);
        if (!field->nvmlReturn && strstr(key, "_ns")) {
            field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
            field->value.ullVal = number(gpu, key);
        }
        if (field->fieldId == NVML_FI_DEV_NVLINK_GET_STATE && DRIVER >= 535)
            field->nvmlReturn = link_state(gpu, field->scopeId, &field->value.uiVal);
    }
    return 0;
}

#define FABRIC(out) \
    memset((out)->clusterUuid, 0, NVML_GPU_FABRIC_UUID_LEN); \
    (out)->clusterUuid[NVML_GPU_FABRIC_UUID_LEN - 1] = number(gpu, "cluster"); /* after zero bytes */ \
    (out)->state = number(gpu, "fabric_state"); \
    (out)->status = number(gpu, "fabric_status"); \
    (out)->cliqueId = number(gpu, "clique")

#if DRIVER >= 535
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, nvmlProcessInfo_t)
NUMBER(nvmlDeviceGetCurrentClocksEventReasons, unsigned long long, "clock_events")

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t gpu, nvmlGpuFabricInfo_t *out) {
    NEED("fabric_state");
    FABRIC(out);
    return 0;
}
#endif

#if DRIVER >= 550
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t gpu, nvmlGpuFabricInfoV_t *info) {
    NEED("fabric_state");
    if (DRIVER >= 580 && info->version == nvmlGpuFabricInfo_v3) {
        nvmlGpuFabricInfo_v3_t *out = (void *)info;
        FABRIC(out);
        out->healthMask = number(gpu, "health_mask");
        out->healthSummary = number(gpu, "health_summary");
        return 0;
    }
    VERSION(info->version, nvmlGpuFabricInfo_v2);
    nvmlGpuFabricInfo_v2_t *out = (void *)info;
    FABRIC(out);
    out->healthMask = number(gpu, "health_mask");
    return 0;
}

nvmlReturn_t nvmlDeviceGetC2cModeInfoV(nvmlDevice_t gpu, nvmlC2cModeInfo_v1_t *out) {
    NEED("c2c");
    out->isC2cEnabled = number(gpu, "c2c");
    return 0;
}

nvmlReturn_t nvmlDeviceGetSramEccErrorStatus(nvmlDevice_t gpu, nvmlEccSramErrorStatus_t *out) {
    NEED("sram_threshold_exceeded");
    VERSION(out->version, nvmlEccSramErrorStatus_v1);
    out->bThresholdExceeded = number(gpu, "sram_threshold_exceeded");
    return 0;
}
#endif

#if DRIVER >= 570
nvmlReturn_t nvmlDeviceGetMarginTemperature(nvmlDevice_t gpu, nvmlMarginTemperature_t *out) {
    NEED("temperature_margin");
    VERSION(out->version, nvmlMarginTemperature_v1);
    out->marginTemperature = number(gpu, "temperature_margin");
    return 0;
}
#endif

#if DRIVER >= 580
NUMBER(nvmlDeviceGetModuleId, unsigned, "module")

nvmlReturn_t nvmlDeviceGetPlatformInfo(nvmlDevice_t gpu, nvmlPlatformInfo_t *out) {
    NEED("chassis");
    VERSION(out->version, nvmlPlatformInfo_v2);
    strncpy((char *)out->chassisSerialNumber, text(gpu, "chassis"), sizeof out->chassisSerialNumber);
    out->slotNumber = number(gpu, "chassis_slot");
    out->trayIndex = number(gpu, "tray");
    return 0;
}

nvmlReturn_t nvmlDeviceGetRepairStatus(nvmlDevice_t gpu, nvmlRepairStatus_t *out) {
    NEED("channel_repair_pending");
    VERSION(out->version, nvmlRepairStatus_v1);
    out->bChannelRepairPending = number(gpu, "channel_repair_pending");
    out->bTpcRepairPending = number(gpu, "tpc_repair_pending");
    return 0;
}

nvmlReturn_t nvmlDeviceGetUnrepairableMemoryFlag_v1(nvmlDevice_t gpu, nvmlUnrepairableMemoryStatus_v1_t *out) {
    NEED("unrepairable");
    out->bUnrepairableMemory = number(gpu, "unrepairable");
    return 0;
}
#endif
