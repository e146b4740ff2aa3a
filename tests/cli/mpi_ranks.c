/* One rank of a test of the CPU's collectives. collectives.bats starts several under mpirun, and names the test. */
#include "base/arith.h"
#include "base/progress.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/mpi.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* The longest is more than is ever in flight, and no world size here divides any of them. */
static const int64_t COUNTS[] = {1, 7, 2051, 2200001};

static Device *device;
static Communicator comm;
static Error err;

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", comm.rank, what);
    exit(EXIT_FAILURE);
}

static void *reserve(int64_t bytes) {
    void *memory = device->ops->reserve(device, (size_t)bytes, &err);
    require(memory != NULL, err.message);
    return memory;
}

static void start(Collective collective) { device->ops->start_collectives(device, &collective, 1); }

static void await(void) {
    device->ops->await_collectives(device);
    require(device->ops->wait(device, &err), err.message);
}

static void barrier(void) {
    double nothing = 0;
    start((Collective){.kind = ALL_REDUCE_DOUBLES, .data = &nothing, .bytes = sizeof nothing});
    await();
}

/* These need all the digits of a float, so the order of a sum shows. */
static float term(int rank, int64_t index) { return (float)(rank % 2 ? -3 : 7) / (float)(index + rank + 11); }

static float sum_in_order(int64_t index) {
    float sum = 0;
    for (int rank = 0; rank < comm.world_size; rank++) sum += term(rank, index);
    return sum;
}

static float *own_terms(int64_t count) {
    float *terms = reserve(count * (int64_t)sizeof *terms);
    for (int64_t i = 0; i < count; i++) terms[i] = term(comm.rank, i);
    return terms;
}

static void require_terms(const float *found, int rank, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++) require(found[i] == term(rank, first + i), "another value came than was sent");
}

static void sum_floats(int64_t count) {
    float *whole = own_terms(count + 1);
    float *shards = own_terms(comm.world_size * count);
    const int64_t bytes = count * (int64_t)sizeof(float);
    start((Collective){.kind = ALL_REDUCE_FLOATS, .data = whole, .bytes = bytes});
    start((Collective){.kind = REDUCE_SCATTER_FLOATS, .data = shards, .bytes = bytes});
    await();
    for (int64_t i = 0; i < count; i++) require(whole[i] == sum_in_order(i), "the all-reduce is wrong");
    require_terms(whole + count, comm.rank, count, 1);
    for (int64_t i = comm.rank * count; i < (comm.rank + 1) * count; i++)
        require(shards[i] == sum_in_order(i), "the reduce-scatter is wrong");
}

/* bf16 holds every whole number up to 256, every second one up to 512, and every fourth up to 1,024. */
static int whole_term(int rank, int64_t index) { return (int)((index + 1) * (2 * rank + 5) % 251); }

static uint16_t bf16_of_exact(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static uint16_t sum_rounded_once(int64_t index) {
    int sum = 0;
    for (int rank = 0; rank < comm.world_size; rank++) sum += whole_term(rank, index);
    float spacing = 1;
    while ((float)sum > 256 * spacing) spacing *= 2;
    return bf16_of_exact(spacing * nearbyintf((float)sum / spacing));
}

static uint16_t *own_bf16_terms(int64_t count) {
    uint16_t *terms = reserve(count * (int64_t)sizeof *terms);
    for (int64_t i = 0; i < count; i++) terms[i] = bf16_of_exact((float)whole_term(comm.rank, i));
    return terms;
}

static void sum_bf16(int64_t count) {
    uint16_t *whole = own_bf16_terms(count);
    uint16_t *shards = own_bf16_terms(comm.world_size * count);
    start((Collective){.kind = ALL_REDUCE_BF16, .data = whole, .bytes = 2 * count});
    start((Collective){.kind = REDUCE_SCATTER_BF16, .data = shards, .bytes = 2 * count});
    await();
    for (int64_t i = 0; i < count; i++) require(whole[i] == sum_rounded_once(i), "the all-reduce of bf16 is wrong");
    for (int64_t i = comm.rank * count; i < (comm.rank + 1) * count; i++)
        require(shards[i] == sum_rounded_once(i), "the reduce-scatter of bf16 is wrong");
}

static void sum_doubles(int64_t count) {
    double *values = reserve(count * (int64_t)sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = (double)(i << 24) + comm.rank;
    start((Collective){.kind = ALL_REDUCE_DOUBLES, .data = values, .bytes = 8 * count});
    await();
    const int64_t sum_of_ranks = comm.world_size * (comm.world_size - 1) / 2;
    for (int64_t i = 0; i < count; i++)
        require(values[i] == (double)((i << 24) * comm.world_size + sum_of_ranks), "the sum of doubles is wrong");
}

static void test_sums(void) {
    for (int i = 0; i < COUNT_OF(COUNTS); i++) {
        sum_floats(COUNTS[i]);
        sum_bf16(COUNTS[i]);
        sum_doubles(COUNTS[i]);
    }
}

static void gather_and_broadcast(int64_t count) {
    const int64_t bytes = count * (int64_t)sizeof(float);
    float *in_place = own_terms(comm.world_size * count);
    float *gathered = reserve(comm.world_size * bytes);
    float *broadcast = own_terms(count);
    const Collective group[] = {
        {.kind = ALL_GATHER_BYTES, .data = in_place, .bytes = bytes, .from = in_place + comm.rank * count},
        {.kind = BROADCAST_BYTES, .root = 1, .data = broadcast, .bytes = bytes},
        {.kind = ALL_GATHER_BYTES, .data = gathered, .bytes = bytes, .from = own_terms(count)}};
    device->ops->start_collectives(device, group, COUNT_OF(group));
    await();
    require_terms(broadcast, 1, 0, count);
    for (int rank = 0; rank < comm.world_size; rank++) {
        require_terms(in_place + rank * count, rank, rank * count, count);
        require_terms(gathered + rank * count, rank, 0, count);
    }
}

static void test_copies(void) {
    for (int i = 0; i < COUNT_OF(COUNTS); i++) gather_and_broadcast(COUNTS[i]);
}

/* The first and the last rank each send two halves to the other and one to itself, before they receive any. */
static void test_sends(void) {
    const int64_t half = 700001;
    const int64_t bytes = half * (int64_t)sizeof(float);
    const int peer = comm.world_size - 1 - comm.rank;
    float *sent = own_terms(2 * half);
    float *received = reserve(3 * bytes);
    const Collective group[] = {{.kind = SEND_BYTES, .root = peer, .data = sent + half, .bytes = bytes},
                                {.kind = SEND_BYTES, .root = peer, .data = sent, .bytes = bytes},
                                {.kind = SEND_BYTES, .root = comm.rank, .data = sent, .bytes = bytes},
                                {.kind = RECEIVE_BYTES, .root = comm.rank, .data = received + 2 * half, .bytes = bytes},
                                {.kind = RECEIVE_BYTES, .root = peer, .data = received, .bytes = bytes},
                                {.kind = RECEIVE_BYTES, .root = peer, .data = received + half, .bytes = bytes}};
    const bool takes_part = peer != comm.rank;
    device->ops->start_collectives(device, group, takes_part ? COUNT_OF(group) : 0);
    sum_floats(half);
    if (!takes_part) return;
    require_terms(received, peer, half, half);
    require_terms(received + half, peer, 0, half);
    require_terms(received + 2 * half, comm.rank, 0, half);
}

/* Rank 0 awaits nothing until the others, which cannot finish without it, have left a file. */
static void test_overlap(void) {
    const int64_t count = 3000001;
    float *values = own_terms(count);
    start((Collective){.kind = ALL_REDUCE_FLOATS, .data = values, .bytes = 4 * count});
    if (comm.rank == 0) {
        const double deadline = clock_seconds() + 30;
        while (access("summed", F_OK) != 0) require(clock_seconds() < deadline, "nothing moved before the await");
    }
    await();
    FILE *mark = fopen("summed", "w");
    require(mark != NULL, "cannot create a file");
    fclose(mark);
    for (int64_t i = 0; i < count; i++) require(values[i] == sum_in_order(i), "the all-reduce is wrong");
}

/* Rank 0 has a collective under way for a second, because the others are late. */
static void test_idling(void) {
    const Collective sum = {.kind = ALL_REDUCE_FLOATS, .data = own_terms(64), .bytes = 256};
    barrier();
    const clock_t before = clock();
    if (comm.rank == 0) start(sum);
    require(device->ops->wait(device, &err), err.message);
    sleep(1);
    require(clock() - before < CLOCKS_PER_SEC / 5, "the communication thread spins");
    if (comm.rank != 0) start(sum);
    await();
}

/* The send is never received. */
static void test_release(void) {
    const int64_t bytes = 8 << 20;
    void *memory = reserve(bytes);
    barrier();
    start((Collective){.kind = SEND_BYTES, .root = comm.rank, .data = memory, .bytes = bytes});
    start((Collective){.kind = ALL_REDUCE_FLOATS, .data = memory, .bytes = bytes});
    usleep(100000);
    device->ops->release(device, reserve(bytes), bytes);
    require(device->ops->wait(device, &err), "releasing other memory dropped the collectives");
    device->ops->release(device, memory, bytes);
    require(!device->ops->wait(device, &err), "the collectives outlive their memory");
    device->ops->await_collectives(device);
}

/* The receive is never answered. */
static void test_abort(void) {
    const int peer = (comm.rank + 1) % comm.world_size;
    start((Collective){.kind = RECEIVE_BYTES, .root = peer, .data = reserve(64), .bytes = 64});
    usleep(100000);
    device->ops->comm_destroy(device, /* together */ false);
}

static void test_failure(void) {
    start((Collective){.kind = SEND_BYTES, .root = comm.world_size, .data = reserve(64), .bytes = 64});
    const double deadline = clock_seconds() + 30;
    while (device->ops->wait(device, &err)) require(clock_seconds() < deadline, "no wait reports the failure");
    require(strstr(err.message, "invalid rank") != NULL, err.message);
}

static const struct {
    const char *name;
    void (*run)(void);
} TESTS[] = {
    {.name = "sums", .run = test_sums},     {.name = "copies", .run = test_copies},
    {.name = "sends", .run = test_sends},   {.name = "overlap", .run = test_overlap},
    {.name = "idling", .run = test_idling}, {.name = "release", .run = test_release},
    {.name = "abort", .run = test_abort},   {.name = "failure", .run = test_failure},
};

int main(int argc, char **argv) {
    int test = 0;
    require(argc == 2, "name one test");
    while (test < COUNT_OF(TESTS) && strcmp(TESTS[test].name, argv[1]) != 0) test++;
    require(test < COUNT_OF(TESTS), "there is no such test");

    const MpiModule *mpi = mpi_load(&err);
    int local_count;
    require(mpi && mpi->start(&comm, &local_count, &err), err.message);
    device = cpu_open(&(DeviceRequest){.threads = 1}, &err);
    require(device && device->ops->comm_init(device, &comm, &err), err.message);
    TESTS[test].run();
    device->ops->comm_destroy(device, /* together */ true);
    mpi->finish();
    device->ops->close(device);
    return EXIT_SUCCESS;
}
