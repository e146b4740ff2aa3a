/* The MPI module, for ranks that compute on the CPU: starting and finishing MPI. */
#include "kernels/cpu/mpi.h"

#include "kernels/cpu/mpi/collectives.h"
#include "kernels/cpu/mpi/queue.h"
#include "kernels/cpu/mpi/requests.h"

static bool count_local_ranks(int *count, Error *err) {
    MPI_Comm local;
    if (!mpi_check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local), err))
        return false;
    if (!mpi_check(MPI_Comm_size(local, count), err)) return false;
    return mpi_check(MPI_Comm_free(&local), err);
}

static bool start(Communicator *comm, int *local_count, Error *err) {
    int thread_support;
    if (!mpi_check(MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &thread_support), err)) return false;
    if (thread_support < MPI_THREAD_SERIALIZED)
        return fail(err, "this MPI cannot be called from a second thread; use one that has MPI_THREAD_SERIALIZED");
    if (!mpi_check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), err)) return false;
    if (!mpi_check(MPI_Comm_rank(MPI_COMM_WORLD, &comm->rank), err)) return false;
    if (!mpi_check(MPI_Comm_size(MPI_COMM_WORLD, &comm->world_size), err)) return false;
    if (!count_local_ranks(local_count, err)) return false;
    return collectives_open(comm, err) && queue_open(collectives_run, err);
}

static void finish(void) {
    queue_close();
    MPI_Finalize();
    collectives_close();
}

__attribute__((visibility("default"))) const MpiModule lmpipe_mpi_module = {.version = DEVICE_MODULE_VERSION,
                                                                            .start = start,
                                                                            .start_collectives = queue_add,
                                                                            .await_collectives = queue_await,
                                                                            .check = queue_check,
                                                                            .uses = queue_uses,
                                                                            .abort = queue_close,
                                                                            .finish = finish};
