/* Stubs of the NVIDIA library functions that onnxruntime's CUDA provider needs to be more than no-ops.
 *
 * Device memory is host memory, and every result is zero. The provider's calls are appended to the file
 * FAKE_CUDA_LOG. FAKE_CUDA_FAULT injects a fault: "driver" (too old), "kernels" (none for this GPU) or "memory".
 */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 2, INVALID_CONFIGURATION = 9, OLD_DRIVER = 35, NO_KERNEL_IMAGE = 209 };
enum { DEVICE_TO_HOST = 2 };

typedef struct { unsigned x, y, z; } dim3;

static void append_log(const char *format, ...) {
    FILE *log = fopen(getenv("FAKE_CUDA_LOG"), "a");
    va_list values;
    va_start(values, format);
    vfprintf(log, format, values);
    va_end(values);
    fclose(log);
}

static int inject_fault(const char *name, int code) {
    const char *selected = getenv("FAKE_CUDA_FAULT");
    return selected && !strcmp(selected, name) ? code : 0;
}

static int allocate(void **pointer, size_t bytes) {
    *pointer = calloc(1, bytes + 1);
    return 0;
}

/* The device: the start of cudaDeviceProp as CUDA 13 lays it out, with an H100's values. */

typedef struct {
    char name[256], identifiers[32];
    size_t memory, shared_memory_per_block;
    int registers_per_block, warp_size;
    size_t pitch;
    int threads_per_block, block_limits[3], grid_limits[3];
    size_t constant_memory;
    int major, minor;
    size_t texture_alignments[2];
    int multiprocessors;
} Properties;

int cudaGetDeviceProperties(Properties *properties, int device) {
    *properties = (Properties){
        .name = "stub", .memory = 80UL << 30, .shared_memory_per_block = 48 << 10, .registers_per_block = 1 << 16,
        .warp_size = 32, .threads_per_block = 1024, .block_limits = {1024, 1024, 64},
        .grid_limits = {0x7fffffff, 0xffff, 0xffff}, .major = 9, .multiprocessors = 132,
    };
    return inject_fault("driver", OLD_DRIVER);
}

int cudaGetDeviceCount(int *count) { *count = 1; return inject_fault("driver", OLD_DRIVER); }
int cudaGetDevice(int *device) { *device = 0; return inject_fault("driver", OLD_DRIVER); }
int cudaSetDevice(int device) { return inject_fault("driver", OLD_DRIVER); }
int cudaDeviceGetAttribute(int *value, int attribute, int device) { *value = 1024; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }
int cuCtxGetCurrent(void **context) { *context = context; return 0; }

/* Errors. */

static __thread int last_error;

int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
const char *cudaGetErrorName(int error) { return "cudaError"; }

const char *cudaGetErrorString(int error) {
    switch (error) {
        case OUT_OF_MEMORY: return "out of memory";
        case OLD_DRIVER: return "CUDA driver version is insufficient for CUDA runtime version";
        case NO_KERNEL_IMAGE: return "no kernel image is available for execution on the device";
        default: return "invalid configuration argument";
    }
}

/* Memory. */

int cudaMalloc(void **pointer, size_t bytes) {
    append_log("allocate %zu\n", bytes);
    return inject_fault("memory", OUT_OF_MEMORY) ?: allocate(pointer, bytes);
}

int cudaMallocHost(void **pointer, size_t bytes) { return allocate(pointer, bytes); }
int cudaHostAlloc(void **pointer, size_t bytes) { return allocate(pointer, bytes); }

int cudaMemcpy(void *to, const void *from, size_t bytes, int direction) {
    if (direction == DEVICE_TO_HOST) {
        append_log("copy_back %zu\n", bytes);
        memset(to, 0, bytes);
    } else {
        memmove(to, from, bytes);
    }
    return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction) {
    return cudaMemcpy(to, from, bytes, direction);
}

/* Streams, events and kernels. */

int cudaStreamCreate(void **stream) { return allocate(stream, 8); }
int cudaStreamCreateWithFlags(void **stream) { return allocate(stream, 8); }
int cudaEventCreateWithFlags(void **event) { return allocate(event, 8); }
int cudaStreamIsCapturing(void *stream, int *capturing) { *capturing = 0; return 0; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
void *__cudaRegisterFatBinary(void) { return calloc(1, 8); }

static __thread dim3 next_grid, next_block;

int __cudaPushCallConfiguration(dim3 grid, dim3 block) { next_grid = grid; next_block = block; return 0; }
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block) { *grid = next_grid; *block = next_block; return 0; }

int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block) {
    unsigned long threads = 1UL * block.x * block.y * block.z;
    int fits = grid.x && grid.y && grid.z && grid.y <= 0xffff && grid.z <= 0xffff && threads && threads <= 1024;
    int error = fits ? inject_fault("kernels", NO_KERNEL_IMAGE) : INVALID_CONFIGURATION;
    append_log(fits ? "launch 0\n" : "bad_launch 0\n");
    if (error) last_error = error;
    return error;
}

/* cuBLAS. A handle is its math mode, and the log has each product's: 0 is plain float32, and 3 is TF32. */

int cublasLtCreate(void **handle) { return allocate(handle, sizeof(int)); }
int cublasCreate_v2(void **handle) { return allocate(handle, sizeof(int)); }
int cublasSetMathMode(int *handle, int mode) { *handle = mode; return 0; }
int cublasGetMathMode(int *handle, int *mode) { *mode = *handle; return 0; }
int cublasSgemm_v2(int *handle) { append_log("product %d\n", *handle); return 0; }
int cublasSgemmStridedBatched(int *handle) { return cublasSgemm_v2(handle); }

int cublasGemmStridedBatchedEx(
    int *handle, int a_transposed, int b_transposed, int m, int n, int k, void *alpha,
    void *a, int a_type, int a_lead, long a_stride, void *b, int b_type, int b_lead, long b_stride, void *beta,
    void *c, int c_type, int c_lead, long c_stride, int count, int compute_type
) {
    enum { COMPUTE_32F = 68, COMPUTE_32F_PEDANTIC = 69 };
    append_log("product %d\n", compute_type == COMPUTE_32F || compute_type == COMPUTE_32F_PEDANTIC ? *handle : compute_type);
    return 0;
}
