/* MPI's statuses and requests, in our terms. */
#pragma once

#include "base/error.h"

#include <mpi.h>
#include <stdint.h>

/* Sends and receives never match the messages of a collective that another pair of ranks has gone ahead to. */
enum { SHARD_TAG, POINT_TO_POINT_TAG };

bool mpi_check(int status, Error *err);

/* As MPI_Waitall, but it leaves the core to others while the collectives are not awaited. */
bool requests_wait(MPI_Request *requests, int64_t count, Error *err);
