/* Times MPI_Allreduce by the same method, out of place as Paceline's sum is. */
#include <mpi.h>
#include <stdlib.h>

#include "sum.h"

static float *output;

static const float *sum(struct contender *contender, size_t count)
{
    MPI_Allreduce(contender->input, output, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    return output;
}

int main(int argc, char **argv)
{
    struct contender contender = {.sum = sum};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &contender.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &contender.size);
    MPI_Alloc_mem(LARGEST_SUM, MPI_INFO_NULL, &contender.input);
    MPI_Alloc_mem(LARGEST_SUM, MPI_INFO_NULL, &output);
    int status = time_sums(&contender, argv + 1);
    if (status != 0)
        MPI_Abort(MPI_COMM_WORLD, status);
    MPI_Free_mem(contender.input);
    MPI_Free_mem(output);
    MPI_Finalize();
    return 0;
}
