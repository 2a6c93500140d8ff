/* A stand-in for libcuda.so.1, for tests only.
 *
 * Its cards are those of ROOT/proc/driver/nvidia/gpus. It finds one only if the kernel lets it open that card's
 * node, ROOT/dev/nvidia<minor>, so a fence decides what it counts. It runs the PTX that it is given, as far as it
 * knows the instructions, and refuses any other.
 *
 * For each card that it uses, a process keeps ROOT/contexts/<card>.<pid> locked. The file says how many MiB the
 * process has, and when it last ran a kernel, in seconds of CLOCK_MONOTONIC.
 *
 * The lines of ROOT/cuda-faults make it misbehave:
 *
 *   fail F CODE            the function F returns CODE
 *   fenced F CODE          the same, but only in a process that some card is denied to
 *   blind                  it finds the cards that it cannot open, too
 *   reversed               it numbers the cards from the last
 *   miscompute             the last thread of a kernel does not run
 *   crash                  it ends the process as it starts
 *
 * With -DCUDA_HEADER='"cuda.h"' it takes its types from NVIDIA's header, and the compiler then checks every
 * signature against that.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#ifdef CUDA_HEADER
#include CUDA_HEADER
#else
typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream;
typedef struct { char bytes[16]; } CUuuid;
#endif

enum { OK = 0, INVALID = 1, OUT_OF_MEMORY = 2, NOT_STARTED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { NO_CONTEXT = 201, INVALID_PTX = 218, OPERATING_SYSTEM = 304, NOT_FOUND = 500 };
enum { MAX_CARDS = 16, CONTEXT_MIB = 300, MAX_PARAMETERS = 4, REGISTERS = 16 };

static struct card {
    char address[16], uuid[48];
    int context_file;
    unsigned long long bytes;
    double last_kernel;
} cards[MAX_CARDS], *current;
static int card_count, is_started, is_fenced;

/* What follows `start` on a line of the faults. */
static const char *fault(const char *start) {
    static char line[128];
    FILE *file = fopen(ROOT "/cuda-faults", "re");
    const char *rest = NULL;
    while (file && !rest && fgets(line, sizeof line, file))
        if (!strncmp(line, start, strlen(start))) rest = line + strlen(start);
    if (file) fclose(file);
    return rest;
}

static int enter(const char *function) {
    char always[96], fenced[96];
    snprintf(always, sizeof always, "fail %s ", function);
    snprintf(fenced, sizeof fenced, "fenced %s ", function);
    const char *code = fault(always) ?: is_fenced ? fault(fenced) : NULL;
    return code ? atoi(code) : is_started ? OK : NOT_STARTED;
}
#define ENTER() for (int code = enter(__func__); code;) return code

/* Without a driver, a node that the cgroup allows gives ENXIO. */
static int can_open(unsigned minor) {
    char path[4096];
    snprintf(path, sizeof path, "%s/dev/nvidia%u", ROOT, minor);
    int node = open(path, O_RDWR | O_CLOEXEC);
    return node >= 0 ? !close(node) : errno == ENXIO;
}

static int find_cards(struct card *found) {
    glob_t files = {0};
    int count = 0;
    glob(ROOT "/proc/driver/nvidia/gpus/*/information", 0, NULL, &files);
    for (size_t n = 0; n < files.gl_pathc && count < MAX_CARDS; n++) {
        FILE *file = fopen(files.gl_pathv[fault("reversed") ? files.gl_pathc - 1 - n : n], "re");
        struct card card = {.context_file = -1};
        unsigned minor = 0;
        for (char line[256]; fgets(line, sizeof line, file);) {
            sscanf(line, "GPU UUID: %47s", card.uuid);
            sscanf(line, "Bus Location: %15s", card.address);
            sscanf(line, "Device Minor: %u", &minor);
        }
        fclose(file);
        if (can_open(minor) || fault("blind")) found[count++] = card;
        else is_fenced = 1;
    }
    globfree(&files);
    return count;
}

CUresult cuInit(unsigned flags) {
    struct card found[MAX_CARDS];
    int count = find_cards(found);
    if (fault("crash")) raise(SIGKILL);
    is_started = 1;
    ENTER();
    if (flags) return INVALID;
    if (!can_open(255)) return OPERATING_SYSTEM;
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    if (!mask) memcpy(cards, found, (size_t)(card_count = count) * sizeof *found);
    /* As in CUDA, the list ends at the first name that fits no card. */
    for (char *rest = strdup(mask ?: ""), *name; card_count < count && (name = strsep(&rest, ",")) && *name;) {
        int n = 0;
        if (strncmp(name, "GPU-", 4)) n = atoi(name);
        else while (n < count && strcmp(found[n].uuid, name)) n++;
        if (n < 0 || n >= count) break;
        cards[card_count++] = found[n];
    }
    return card_count ? OK : NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    *count = card_count;
    return OK;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    *device = ordinal;
    return ordinal < card_count ? OK : INVALID_DEVICE;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    ENTER();
    const char *digits = cards[device].uuid + strlen("GPU");
    for (int n = 0; n < 16; n++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", (unsigned char *)&uuid->bytes[n]);
    }
    return OK;
}

static void publish(struct card *card) {
    char line[64];
    int length = snprintf(line, sizeof line, "%10llu %20.3f\n", CONTEXT_MIB + (card->bytes >> 20), card->last_kernel);
    if (card->context_file >= 0 && pwrite(card->context_file, line, (size_t)length, 0) != length) abort();
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    struct card *card = &cards[device];
    if (card->context_file < 0) {
        char path[4096];
        snprintf(path, sizeof path, "%s/contexts/%s.%d", ROOT, card->address, getpid());
        card->context_file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
        flock(card->context_file, LOCK_EX);
    }
    publish(card);
    *context = (CUcontext)card;
    return OK;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER();
    current = (struct card *)context;
    return OK;
}

CUresult cuCtxSynchronize(void) {
    ENTER();
    return current ? OK : NO_CONTEXT;
}

/* The host's memory stands in for the GPU's, and costs nothing until it is written. */
CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    ENTER();
    if (!current) return NO_CONTEXT;
    if (!(*address = (uintptr_t)calloc(1, bytes))) return OUT_OF_MEMORY;
    current->bytes += bytes;
    publish(current);
    return OK;
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) {
    ENTER();
    memcpy(to, (void *)(uintptr_t)from, bytes);
    return OK;
}

CUresult cuModuleLoadData(CUmodule *module, const void *text) {
    ENTER();
    *module = (CUmodule)strdup(text);
    return !current ? NO_CONTEXT : strstr(text, ".version ") && strstr(text, ".target sm_") ? OK : INVALID_PTX;
}

/* A function is its text, from its parameters on. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER();
    char entry[128];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    const char *start = strstr((char *)module, entry);
    *function = start ? (CUfunction)(start + strlen(entry)) : NULL;
    return start ? OK : NOT_FOUND;
}

struct thread {
    uint64_t id, narrow[REGISTERS], wide[REGISTERS], constant, parameters[MAX_PARAMETERS];
    char names[MAX_PARAMETERS][32];
};

static uint64_t *operand(struct thread *thread, const char *name) {
    unsigned n;
    if (sscanf(name, "%%rd%u", &n) == 1 && n < REGISTERS) return &thread->wide[n];
    if (sscanf(name, "%%r%u", &n) == 1 && n < REGISTERS) return &thread->narrow[n];
    if (!strcmp(name, "%tid.x")) return &thread->id;
    for (n = 0; n < MAX_PARAMETERS; n++)
        if (!strcmp(name, thread->names[n])) return &thread->parameters[n];
    char *end;
    thread->constant = strtoull(name, &end, 10);
    return *end ? NULL : &thread->constant;
}

static int execute(struct thread *thread, char *statement) {
    const char *between = " \t\n,[]";
    char *rest, *name = strtok_r(statement, between, &rest);
    uint64_t *to = NULL, from[3] = {0};
    if (!name || !strcmp(name, ".reg") || !strcmp(name, "ret")) return OK;
    int n = -1;
    for (char *word; n < 3 && (word = strtok_r(NULL, between, &rest)); n++) {
        uint64_t *value = operand(thread, word);
        if (!value) return INVALID_PTX;
        if (n < 0) to = value;
        else from[n] = *value;
    }
    if (!to) return INVALID_PTX;
    if (!strncmp(name, "ld.param.", 9) || !strcmp(name, "mov.u32") || !strcmp(name, "cvta.to.global.u64")) *to = from[0];
    else if (!strcmp(name, "mad.lo.u32")) *to = (uint32_t)(from[0] * from[1] + from[2]);
    else if (!strcmp(name, "mul.wide.u32")) *to = from[0] * from[1];
    else if (!strcmp(name, "add.u64")) *to = from[0] + from[1];
    else if (!strcmp(name, "st.global.u32")) *(uint32_t *)(uintptr_t)*to = (uint32_t)from[0];
    else return INVALID_PTX;
    return OK;
}

/* No instruction that it knows can tell one block from another, so it runs only the first. */
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
    ENTER();
    if (!current) return NO_CONTEXT;
    if (!grid_x || !grid_y || !grid_z || !block_x || block_y != 1 || block_z != 1 || shared_bytes || stream || extra)
        return INVALID;
    struct thread thread = {0};
    const char *text = (const char *)function;
    unsigned bits;
    for (int n = 0, length; n < MAX_PARAMETERS && sscanf(text, " .param .u%u %31[a-z_]%n", &bits, thread.names[n], &length) == 2; n++) {
        thread.parameters[n] = bits == 64 ? *(uint64_t *)parameters[n] : *(uint32_t *)parameters[n];
        text += length + 1;
    }
    text = strchr(text, '{') + 1;
    int code = OK;
    for (unsigned threads = block_x - !!fault("miscompute"); !code && thread.id < threads; thread.id++) {
        char *body = strndup(text, strcspn(text, "}"));
        for (char *rest = body, *statement; !code && (statement = strsep(&rest, ";"));) code = execute(&thread, statement);
        free(body);
    }
    /* A large grid takes a while, for which the caller needs no processor. */
    usleep(grid_x / 100);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    current->last_kernel = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
    publish(current);
    return code;
}
