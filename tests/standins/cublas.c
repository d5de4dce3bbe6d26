/* A libcublas.so.12 that really multiplies, in the memory of cuda.c's GPUs. cuda.py drives it.
 * Matrices are column-major, as in cuBLAS. */
#include <cublas_v2.h>
#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CUDA(type, name) ((type)dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))
#define FAULT(point) CUDA(int (*)(const char *, char *), "standin_fault")(point, NULL)
#define ON_GPU(pointer, bytes) CUDA(int (*)(const void *, size_t), "standin_allocated")(pointer, bytes)
#define ENTER() do { \
    int code = FAULT(__func__); \
    if (code || handle != &context) return code ? code : CUBLAS_STATUS_NOT_INITIALIZED; \
} while (0)

static struct cublasContext { int unused; } context;

/* The combinations that cublasGemmEx takes, of those that the check uses. The speeds are made up. */
static const struct kind {
    cudaDataType input, output;
    cublasComputeType_t compute;
    int input_bytes, output_bytes;
    double tflops;
    const char *wrong, *inexact, *lacks;
} kinds[] = {
#define POINTS(name) "wrong_" name, "inexact_" name, "lacks_" name
    {CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F, 4, 4, 50, POINTS("fp32")},
    {CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F, 8, 8, 60, POINTS("fp64")},
    {CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32, 4, 4, 350, POINTS("tf32")},
    {CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F, 2, 4, 700, POINTS("bf16")},
    {CUDA_R_8I, CUDA_R_32I, CUBLAS_COMPUTE_32I, 1, 4, 1400, POINTS("int8")},
};

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) {
    *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : type == MINOR_VERSION ? CUBLAS_VER_MINOR : CUBLAS_VER_PATCH;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusName(cublasStatus_t status) {
#define NAME(code) case code: return #code
    switch (status) {
        NAME(CUBLAS_STATUS_NOT_INITIALIZED);
        NAME(CUBLAS_STATUS_ALLOC_FAILED);
        NAME(CUBLAS_STATUS_INVALID_VALUE);
        NAME(CUBLAS_STATUS_EXECUTION_FAILED);
        NAME(CUBLAS_STATUS_NOT_SUPPORTED);
        default: return "<unknown>";
    }
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *result) {
    cublasHandle_t handle = *result = &context;
    ENTER();
    return CUDA(int (*)(void), "standin_device")() < 0 ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    ENTER();
    return CUBLAS_STATUS_SUCCESS;
}

static double element(const struct kind *kind, const void *matrix, size_t at) {
    union { uint32_t bits; float number; } single;
    if (kind->input == CUDA_R_64F) return ((const double *)matrix)[at];
    if (kind->input == CUDA_R_8I) return ((const int8_t *)matrix)[at];
    single.bits = kind->input == CUDA_R_16BF ? (uint32_t)((const uint16_t *)matrix)[at] << 16
                                             : ((const uint32_t *)matrix)[at];
    if (kind->compute == CUBLAS_COMPUTE_32F_FAST_TF32) single.bits &= ~0x1fffu; /* 10 bits of mantissa */
    return single.number;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                            int k, const void *alpha, const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C, cudaDataType Ctype, int ldc,
                            cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
    ENTER();
    const struct kind *kind = NULL;
    for (size_t at = 0; at < sizeof kinds / sizeof *kinds; at++)
        if (kinds[at].input == Atype && Atype == Btype && kinds[at].output == Ctype && kinds[at].compute == computeType)
            kind = &kinds[at];
    if (!kind || transa != CUBLAS_OP_T || transb != CUBLAS_OP_N || algo != CUBLAS_GEMM_DEFAULT || FAULT(kind->lacks))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (lda < k || ldb < k || ldc < m || !ON_GPU(A, (size_t)lda * m * kind->input_bytes) ||
        !ON_GPU(B, (size_t)ldb * n * kind->input_bytes) || !ON_GPU(C, (size_t)ldc * n * kind->output_bytes))
        return CUBLAS_STATUS_INVALID_VALUE;
    CUDA(void (*)(const char *, double), "standin_work")("product_speed", 2e-12 * m * n * k / kind->tflops);
    if (FAULT("drop_product")) return CUBLAS_STATUS_SUCCESS;

    for (size_t j = 0; j < n; j++)
        for (size_t i = 0; i < m; i++) {
#define DOT(type) { \
    type sum = 0, *to = (type *)C + i + j * ldc; \
    for (size_t l = 0; l < k; l++) sum += (type)element(kind, A, l + i * lda) * (type)element(kind, B, l + j * ldb); \
    *to = *(const type *)alpha * sum + (*(const type *)beta ? *(const type *)beta * *to : 0); \
}
            if (Ctype == CUDA_R_64F) DOT(double) else if (Ctype == CUDA_R_32I) DOT(int32_t) else DOT(float)
        }

    /* A fault's number is one more than the bit that it flips, in the last element. */
    int bit = FAULT("wrong"), more = FAULT(kind->wrong);
    double sample = element(kind, A, 0);
    bit = more ? more : bit;
    if (!bit && (sample != floor(sample) || fabs(sample) > 127)) bit = FAULT(kind->inexact);
    if (bit--) ((uint8_t *)C)[((size_t)ldc * (n - 1) + m - 1) * kind->output_bytes + bit / 8] ^= 1 << bit % 8;
    return CUBLAS_STATUS_SUCCESS;
}

#define COMPARISON(letter, type) \
    cublasStatus_t cublas##letter##geam(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, \
                                        int m, int n, const type *alpha, const type *A, int lda, const type *beta, \
                                        const type *B, int ldb, type *C, int ldc) { \
        ENTER(); \
        size_t bytes = sizeof(type) * m * n; \
        if (transa != CUBLAS_OP_N || transb != CUBLAS_OP_N || lda != m || ldb != m || ldc != m || \
            !ON_GPU(A, bytes) || !ON_GPU(B, bytes) || !ON_GPU(C, bytes)) return CUBLAS_STATUS_INVALID_VALUE; \
        for (size_t at = 0; at < (size_t)m * n; at++) C[at] = *alpha * A[at] + *beta * B[at]; \
        return CUBLAS_STATUS_SUCCESS; \
    } \
    cublasStatus_t cublas##letter##asum_v2(cublasHandle_t handle, int n, const type *x, int incx, type *result) { \
        ENTER(); \
        if (incx != 1 || !ON_GPU(x, sizeof(type) * n)) return CUBLAS_STATUS_INVALID_VALUE; \
        for (*result = 0; n--;) *result += fabs(x[n]); \
        if (FAULT("blind")) *result = 0; \
        return CUBLAS_STATUS_SUCCESS; \
    }

COMPARISON(S, float)
COMPARISON(D, double)
