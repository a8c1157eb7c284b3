/* The calls of cuBLAS that the example makes. Matrices are column-major, as they are there. */
#include <cblas.h>
#include <cublas_v2.h>

#include "tests/example_on_host/runtime.h"

static struct cublasContext {
    bool open;
} context;

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    context.open = true;
    *handle = &context;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    if (handle != &context || !context.open)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    context.open = false;
    return CUBLAS_STATUS_SUCCESS;
}

/* `rows` and `columns` are those after the operation. */
static bool is_matrix(cublasOperation_t operation, int rows, int columns, const float *values,
                      int leading)
{
    if (operation == CUBLAS_OP_T)
        return is_matrix(CUBLAS_OP_N, columns, rows, values, leading);
    return operation == CUBLAS_OP_N && rows > 0 && columns > 0 && leading >= rows &&
           is_on_device(values, ((size_t)leading * (columns - 1) + rows) * sizeof *values);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t transa,
                           cublasOperation_t transb, int m, int n, int k, const float *alpha,
                           const float *A, int lda, const float *B, int ldb, const float *beta,
                           float *C, int ldc)
{
    if (handle != &context || !context.open)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    if (!is_matrix(transa, m, k, A, lda) || !is_matrix(transb, k, n, B, ldb) ||
        !is_matrix(CUBLAS_OP_N, m, n, C, ldc) || is_on_device(alpha, 1) || is_on_device(beta, 1))
        return CUBLAS_STATUS_INVALID_VALUE;
    cblas_sgemm(CblasColMajor, transa == CUBLAS_OP_T ? CblasTrans : CblasNoTrans,
                transb == CUBLAS_OP_T ? CblasTrans : CblasNoTrans, m, n, k, *alpha, A, lda, B, ldb,
                *beta, C, ldc);
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_NOT_INITIALIZED ? "the library was not initialized"
                                                   : "an unsupported value or parameter was passed";
}
