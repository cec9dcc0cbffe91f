/* A stand-in libnvidia-ml.so.1 for tests. Every answer is a file in the folder $FAKE_NVML, read at each call:
 * `count`, then `0/uuid`, `0/power` and so on. A missing file is NOT_SUPPORTED, and a file holding `!N` is error N.
 * A handle is a folder's name: `0` for a card, `0/mig1` for one of its MIG instances. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, SLOTS = 7 };
typedef const char *Device;
typedef unsigned long long u64;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { unsigned version, sensor; int degrees; } Temperature;
typedef struct { char legacy_id[16]; unsigned domain, bus, device; } Pci;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;

static int sessions;

static int get(Device device, const char *name, char *text, size_t size) {
    char path[4096];
    if (!sessions) return UNINITIALIZED;
    snprintf(path, sizeof path, "%s/%s/%s", getenv("FAKE_NVML"), device, name);
    FILE *file = fopen(path, "r");
    if (!file) return NOT_SUPPORTED;
    if (!fgets(text, size, file)) text[0] = 0;
    fclose(file);
    text[strcspn(text, "\n")] = 0;
    return text[0] == '!' ? atoi(text + 1) : OK;
}

#define SCAN(device, name, ...) \
    char text[256]; \
    int status = get(device, name, text, sizeof text); \
    if (status == OK) sscanf(text, __VA_ARGS__); \
    return status

static int open_handle(Device *out, const char *name) {
    char text[96];
    int status = get(name, "uuid", text, sizeof text);
    *out = strdup(name);
    return status == NOT_SUPPORTED ? NOT_FOUND : status;
}

int nvmlInitWithFlags(unsigned flags) {
    char text[16];
    sessions++;
    int status = get(".", "init", text, sizeof text);
    if (status) sessions--;
    return status;
}
int nvmlShutdown(void) { return sessions ? (sessions--, OK) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlDeviceGetCount_v2(unsigned *n) { SCAN(".", "count", "%u", n); }
int nvmlDeviceGetName(Device d, char *out, unsigned size) { return get(d, "name", out, size); }
int nvmlDeviceGetUUID(Device d, char *out, unsigned size) { return get(d, "uuid", out, size); }
int nvmlDeviceGetPciInfo_v3(Device d, Pci *p) { SCAN(d, "pci", "%x:%x:%x", &p->domain, &p->bus, &p->device); }
int nvmlDeviceGetCudaComputeCapability(Device d, int *major, int *minor) { SCAN(d, "arch", "%d.%d", major, minor); }
int nvmlDeviceGetMemoryInfo(Device d, Memory *m) { SCAN(d, "memory", "%llu of %llu", &m->used, &m->total); }
int nvmlDeviceGetMemoryInfo_v2(Device d, Memory2 *m) { SCAN(d, "memory_v2", "%llu of %llu", &m->used, &m->total); }
int nvmlDeviceGetNumaNodeId(Device d, int *node) { SCAN(d, "numa_node", "%d", node); }
int nvmlDeviceGetTemperatureV(Device d, Temperature *t) { SCAN(d, "temperature_v", "%d", &t->degrees); }
int nvmlSystemGetCudaDriverVersion(int *version) { SCAN(".", "cuda", "%d", version); }
int nvmlDeviceGetUtilizationRates(Device d, unsigned *gpu) { SCAN(d, "use", "%u", gpu); }
int nvmlDeviceGetPowerUsage(Device d, unsigned *mw) { SCAN(d, "power", "%u", mw); }
int nvmlDeviceGetTemperature(Device d, int sensor, unsigned *c) { SCAN(d, "temperature", "%u", c); }
int nvmlDeviceGetTotalEnergyConsumption(Device d, u64 *mj) { SCAN(d, "energy", "%llu", mj); }
int nvmlDeviceGetMigMode(Device d, unsigned *now, unsigned *pending) { SCAN(d, "mig_mode", "%u", now); }
int nvmlDeviceGetMaxMigDeviceCount(Device d, unsigned *n) { *n = SLOTS; return OK; }

/* Cards whose `nvlink` files are equal are joined. */
int nvmlDeviceGetP2PStatus(Device a, Device b, int capability, int *result) {
    char first[16], second[16];
    int status = get(a, "nvlink", first, sizeof first);
    if (status || (status = get(b, "nvlink", second, sizeof second))) return status;
    *result = capability == 2 && !strcmp(first, second) ? 0 : 5;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) {
    char name[16];
    snprintf(name, sizeof name, "%u", index);
    return open_handle(out, name);
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device card, unsigned slot, Device *out) {
    char name[32];
    snprintf(name, sizeof name, "%s/mig%u", card, slot);
    return open_handle(out, name);
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device instance, Device *out) {
    return nvmlDeviceGetHandleByIndex_v2(atoi(instance), out);
}

static int has_uuid(Device device, const char *uuid) {
    char text[96];
    return get(device, "uuid", text, sizeof text) == OK && !strcmp(text, uuid);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device *out) {
    unsigned count = 0;
    int status = nvmlDeviceGetCount_v2(&count);
    for (unsigned index = 0; index < count; index++) {
        Device card;
        nvmlDeviceGetHandleByIndex_v2(index, &card);
        if (has_uuid(*out = card, uuid)) return OK;
        for (unsigned slot = 0; slot < SLOTS; slot++)
            if (!nvmlDeviceGetMigDeviceHandleByIndex(card, slot, out) && has_uuid(*out, uuid)) return OK;
    }
    return status ? status : NOT_FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *count, Process *out) {
    char text[64];
    unsigned room = *count;
    *count = get(d, "process", text, sizeof text) == OK;
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) sscanf(text, "%u %llu", &out->pid, &out->used);
    return OK;
}
