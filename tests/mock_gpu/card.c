/* Stands in for the CUDA runtime, the driver and cuBLAS. Its memory is host memory, and its kernels do nothing.
 *
 * A function that PyTorch links and that is missing here succeeds and does nothing: see build.py. One that is
 * here declares only the leading parameters that it uses, which the C calling convention allows.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"
#include "mock.h"

int mock_moves_data;
long mock_launches, mock_syncs, mock_pageable_copies;

/* Libraries only compare their handles and pass them back, so any distinct address serves. */
static void *new_handle(void) { return calloc(1, 256); }

static double setting(const char *name, double otherwise) {
    const char *text = getenv(name);
    return text ? atof(text) : otherwise;
}

/* ---- The card: an H100 ---- */

enum {
    PROCESSORS = 132,
    WARP = 32,
    BLOCK_THREADS = 1024,
    REGISTERS = 65536,
    SHARED_BYTES = 48 << 10,
    MOST_SHARED_BYTES = 227 << 10,
    LONGEST_GRID = 0x7fffffff,
    WIDEST_GRID = 65535,
    CUDA_VERSION = 13000,
};

static __thread int current_device;
static __thread cudaError_t last_error;

static size_t card_bytes(void) { return setting("MOCK_GPU_GIB", 79.11) * (1 << 30); }

int cudaGetDeviceCount(int *count) { *count = setting("MOCK_GPU_COUNT", 1); return 0; }
int cudaGetDevice(int *device) { *device = current_device; return 0; }
int cudaSetDevice(int device) { current_device = device; return 0; }
int cudaDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = CUDA_VERSION; return 0; }

int cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .name = "Mock H100",
        .major = 9,
        .totalGlobalMem = card_bytes(),
        .l2CacheSize = 50 << 20,
        .multiProcessorCount = PROCESSORS,
        .warpSize = WARP,
        .maxThreadsPerBlock = BLOCK_THREADS,
        .maxThreadsPerMultiProcessor = 2 * BLOCK_THREADS,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {BLOCK_THREADS, BLOCK_THREADS, 64},
        .maxGridSize = {LONGEST_GRID, WIDEST_GRID, WIDEST_GRID},
        .sharedMemPerBlock = SHARED_BYTES,
        .sharedMemPerBlockOptin = MOST_SHARED_BYTES,
        .sharedMemPerMultiprocessor = MOST_SHARED_BYTES + 1024,
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .unifiedAddressing = 1,
    };
    return 0;
}

static int attribute_value(enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return PROCESSORS;
    case cudaDevAttrWarpSize: return WARP;
    case cudaDevAttrMaxRegistersPerBlock: return REGISTERS;
    case cudaDevAttrMaxSharedMemoryPerBlock: return SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MOST_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return MOST_SHARED_BYTES + 1024;
    case cudaDevAttrMaxGridDimX: return LONGEST_GRID;
    case cudaDevAttrMaxGridDimY: return WIDEST_GRID;
    case cudaDevAttrMaxGridDimZ: return WIDEST_GRID;
    default: return BLOCK_THREADS; /* the rest only size a launch, and must not be zero */
    }
}

int cudaDeviceGetAttribute(int *value, int attribute) { *value = attribute_value(attribute); return 0; }

/* ---- Memory ---- */

enum { PINNED = -1, MOST_DEVICES = 64 };

/* Memory of one card, or pinned memory of the host. */
struct block {
    char *start;
    size_t bytes;
    int device;
    struct block *next;
};

static struct block *blocks;
static size_t used_bytes[MOST_DEVICES];
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

/* The kernel gives a mapping pages only when they are touched, so a small host can hold a whole card. */
static int allocate(void **pointer, size_t bytes, int device) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *pointer = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (*pointer == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&blocks_lock);
    *block = (struct block){*pointer, bytes, device, blocks};
    blocks = block;
    if (device != PINNED) used_bytes[device] += bytes;
    pthread_mutex_unlock(&blocks_lock);
    return 0;
}

static int release(void *pointer) {
    pthread_mutex_lock(&blocks_lock);
    struct block **link = &blocks;
    while (*link && (*link)->start != pointer) link = &(*link)->next;
    struct block *block = *link;
    if (block) {
        *link = block->next;
        if (block->device != PINNED) used_bytes[block->device] -= block->bytes;
        munmap(block->start, block->bytes + 1);
        free(block);
        COUNT(mock_syncs, 1);
    }
    pthread_mutex_unlock(&blocks_lock);
    return 0;
}

static struct cudaPointerAttributes describe(const char *pointer) {
    struct cudaPointerAttributes found = {.type = cudaMemoryTypeUnregistered};
    pthread_mutex_lock(&blocks_lock);
    struct block *block = blocks;
    while (block && (pointer < block->start || pointer > block->start + block->bytes)) block = block->next;
    if (block) {
        found.type = block->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        found.device = block->device == PINNED ? 0 : block->device;
    }
    pthread_mutex_unlock(&blocks_lock);
    return found;
}

int cudaMalloc(void **pointer, size_t bytes) {
    if (used_bytes[current_device] + bytes > card_bytes()) return last_error = cudaErrorMemoryAllocation;
    return allocate(pointer, bytes, current_device);
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = card_bytes();
    *free_bytes = card_bytes() - used_bytes[current_device];
    return 0;
}

int cudaHostAlloc(void **pointer, size_t bytes) { return allocate(pointer, bytes, PINNED); }
int cudaFree(void *pointer) { return release(pointer); }
int cudaFreeHost(void *pointer) { return release(pointer); }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *pointer) { *out = describe(pointer); return 0; }

/* Host code reads sizes and flags back from the card, so this many bytes are moved even without values. */
enum { ALWAYS_MOVED = 4096 };

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToDevice)
        COUNT(mock_launches, 1);
    else if (describe(kind == cudaMemcpyDeviceToHost ? to : from).type == cudaMemoryTypeUnregistered)
        COUNT(mock_pageable_copies, 1);
    if (mock_moves_data || bytes <= ALWAYS_MOVED) memmove(to, from, bytes);
    return 0;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    COUNT(mock_syncs, 1);
    return cudaMemcpyAsync(to, from, bytes, kind);
}

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice);
}

int cudaMemsetAsync(void *to, int byte, size_t bytes) {
    COUNT(mock_launches, 1);
    if (mock_moves_data || bytes <= ALWAYS_MOVED) memset(to, byte, bytes);
    return 0;
}

/* ---- Streams and events: all work is done by the time that it is queued ---- */

static char the_event;

int cudaStreamCreate(void **stream) { *stream = new_handle(); return 0; }
int cudaStreamCreateWithFlags(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreate(stream); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -5; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = cudaStreamCaptureStatusNone; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cudaEventCreate(void **event) { *event = &the_event; return 0; }
int cudaEventCreateWithFlags(void **event) { return cudaEventCreate(event); }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }

#define WAITS(name) int name(void) { COUNT(mock_syncs, 1); return 0; }
WAITS(cudaDeviceSynchronize)
WAITS(cudaEventSynchronize)
WAITS(cudaStreamSynchronize)

/* ---- Kernels ---- */

#define LAUNCHES(name) int name(void) { COUNT(mock_launches, 1); return 0; }
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)

enum { KERNEL_REGISTERS = 32 };
static char the_kernel;

void *__cudaRegisterFatBinary(void) { return new_handle(); }
int __cudaGetKernel(void **kernel) { *kernel = &the_kernel; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { *count = 2; return 0; }
int cublasCreate_v2(void **handle) { *handle = new_handle(); return 0; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = BLOCK_THREADS, .numRegs = KERNEL_REGISTERS, .ptxVersion = 90, .binaryVersion = 90};
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference, int wanted, void *results,
    int *found
) {
    *found = 1;
    return 0;
}

/* ---- The driver, which Triton calls directly ---- */

enum { FUNCTION_MAX_THREADS = 0, FUNCTION_REGISTERS = 4, DRIVER_INVALID_VALUE = 1 };
static char the_context;

int cuInit(void) { return 0; }
int cuCtxGetLimit(void) { return 0; }
int cuCtxSetLimit(void) { return 0; }
int cuModuleUnload(void) { return 0; }
int cuGetErrorString(int error, const char **text) { *text = "an error of the mock card"; return 0; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = 1; return 0; }
int cuCtxGetCurrent(void **context) { *context = &the_context; return 0; }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
/* NVRTC, which compiles ops such as erfinv on first use, asks for the driver's private tables, and does without. */
int cuGetExportTable(const void **table) { *table = NULL; return DRIVER_INVALID_VALUE; }
int cuModuleLoadData(void **module) { *module = new_handle(); return 0; }
int cuModuleGetFunction(void **function) { *function = new_handle(); return 0; }

int cuFuncGetAttribute(int *value, int attribute) {
    *value = 0;
    if (attribute == FUNCTION_MAX_THREADS) *value = BLOCK_THREADS;
    if (attribute == FUNCTION_REGISTERS) *value = KERNEL_REGISTERS;
    return 0;
}

/* Triton asks for each pointer's address on the card, and so refuses a CPU tensor. */
int cuPointerGetAttribute(void **address, int attribute, void *pointer) {
    if (pointer && describe(pointer).type == cudaMemoryTypeUnregistered) return DRIVER_INVALID_VALUE;
    *address = pointer;
    return 0;
}

static int do_nothing(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, long flags, int *status) {
    void *ours = dlsym(RTLD_DEFAULT, name);
    *function = ours ? ours : (void *)do_nothing;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}
