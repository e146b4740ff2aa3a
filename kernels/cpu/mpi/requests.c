#include "kernels/cpu/mpi/requests.h"

#include "kernels/cpu/mpi/queue.h"

/* One poll takes only one step of a transfer, such as reading one fragment or answering a request to send. */
enum { POLLS_BETWEEN_PAUSES = 16 };

bool mpi_check(int status, Error *err) {
    if (status == MPI_SUCCESS) return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(status, text, &length);
    return fail(err, "MPI failed: %s", text);
}

/* Testing one request makes all progress, and its error says more than MPI_Testall's. */
static bool wait_for_one(MPI_Request *request, Error *err) {
    for (int64_t polls = 1;; polls++) {
        int is_done;
        if (!mpi_check(MPI_Test(request, &is_done, MPI_STATUS_IGNORE), err)) return false;
        if (is_done) return true;
        if (polls % POLLS_BETWEEN_PAUSES == 0 && !queue_pause(err)) return false;
    }
}

bool requests_wait(MPI_Request *requests, int64_t count, Error *err) {
    for (int64_t i = 0; i < count; i++) {
        if (!wait_for_one(&requests[i], err)) return false;
    }
    return true;
}
