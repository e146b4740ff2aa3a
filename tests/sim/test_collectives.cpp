/* Collectives between ranks, and planted mistakes in them, which the stand-in for NCCL must bring to light. */
#include "tests/sim/harness.h"

#include <math.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

/* A shard is longer than what the stand-in moves at a time. */
constexpr int64_t SHARD = 70001, SHARD_BYTES = SHARD * sizeof(float), VALUES = 4 * SHARD;

struct Outcome {
    std::vector<float> values;
    std::string error;
    int64_t bytes_sent;
};

using RankProgram = void(int rank, float *values);

float first_value(int rank, int64_t index) { return (float)((rank + 1) * (index + 1)); }

/* Runs the program in this process as the rank `watched`, and in a child as each other. Returns what that rank then
 * has. */
Outcome on_ranks(int world_size, int watched, RankProgram *program) {
    Error err = {};
    Communicator comm = {.rank = watched, .world_size = world_size, .given_up = [] { return false; }};
    assert_ok(gpu_comm_unique_id(gpu, &comm, &err), err);
    std::vector<pid_t> children;
    for (int rank = 0; rank < world_size && comm.rank == watched; rank++) {
        if (rank == watched) continue;
        children.push_back(fork());
        if (children.back() == 0) comm.rank = rank;
    }
    sim::current_device = comm.rank;
    const int64_t sent_before = sim::tallied("bytes sent");
    float *values = reserve<float>(VALUES);
    std::vector<float> host(VALUES);
    for (int64_t i = 0; i < VALUES; i++) host[i] = first_value(comm.rank, i);
    gpu_upload(gpu, values, host.data(), VALUES * sizeof(float));
    if (gpu_comm_init(gpu, &comm, &err)) program(comm.rank, values);
    gpu_download(gpu, host.data(), values, VALUES * sizeof(float));
    gpu_wait(gpu, &err);
    if (comm.rank != watched) _exit(0);
    for (const pid_t child : children) {
        if (*err.message) kill(child, SIGKILL); /* It may be waiting for this rank. */
        waitpid(child, nullptr, 0);
    }
    return {.values = host, .error = err.message, .bytes_sent = sim::tallied("bytes sent") - sent_before};
}

Outcome on_two_ranks(RankProgram *program) { return on_ranks(2, 0, program); }

/* The shard must hold what `rank` began with in its shard `source`. */
void assert_shard_came_from(const Outcome &outcome, int64_t shard, int rank, int64_t source) {
    assert_string_equal(outcome.error.c_str(), "");
    for (int64_t i = 0; i < SHARD; i++)
        assert_near(outcome.values[shard * SHARD + i], first_value(rank, source * SHARD + i), 0);
}

Collective on_shard(CollectiveKind kind, int peer, float *values, int64_t shard) {
    return {.kind = kind, .root = peer, .data = values + shard * SHARD, .bytes = SHARD_BYTES};
}

Collective all_gather(float *values, const float *from) {
    return {.kind = ALL_GATHER_BYTES, .data = values, .bytes = SHARD_BYTES, .from = from};
}

Collective all_reduce(float *values, int64_t count) {
    return {.kind = ALL_REDUCE_FLOATS, .data = values, .bytes = count * (int64_t)sizeof *values};
}

Collective broadcast(int root, float *value) {
    return {.kind = BROADCAST_BYTES, .root = root, .data = value, .bytes = sizeof *value};
}

void run_and_await(std::vector<Collective> collectives) {
    gpu_start_collectives(gpu, collectives.data(), (int64_t)collectives.size());
    gpu_await_collectives(gpu);
}

void assert_caught(const char *why, RankProgram *program) {
    assert_non_null(strstr(on_two_ranks(program).error.c_str(), why));
}

void assert_mismatch_caught(RankProgram *program) { assert_caught("collectives differ", program); }

void an_all_reduce_gives_the_sum(void **) {
    const Outcome outcome = on_two_ranks([](int, float *values) { run_and_await({all_reduce(values, 1)}); });
    assert_near(outcome.values[0], 3, 0);
}

void an_all_reduce_that_is_not_awaited_does_not(void **) {
    const Outcome outcome = on_two_ranks([](int, float *values) {
        const Collective sum = all_reduce(values, 1);
        gpu_start_collectives(gpu, &sum, 1);
    });
    assert_near(outcome.values[0], 1, 0);
}

void other_counts_are_refused(void **) {
    assert_mismatch_caught([](int rank, float *values) { run_and_await({all_reduce(values, 1 + rank)}); });
}

void other_types_are_refused(void **) {
    assert_mismatch_caught([](int rank, float *values) {
        const Collective one_float = {.kind = ALL_REDUCE_FLOATS, .data = values, .bytes = sizeof(float)};
        const Collective one_double = {.kind = ALL_REDUCE_DOUBLES, .data = values, .bytes = sizeof(double)};
        run_and_await({rank == 0 ? one_float : one_double});
    });
}

void another_order_is_refused(void **) {
    assert_mismatch_caught([](int rank, float *values) {
        run_and_await({broadcast(rank, values), broadcast(1 - rank, values + 1)});
    });
}

void a_reduce_scatter_sums_the_own_shard_and_spoils_the_rest(void **) {
    const Outcome outcome = on_ranks(3, 1, [](int, float *values) {
        run_and_await({{.kind = REDUCE_SCATTER_FLOATS, .data = values, .bytes = SHARD_BYTES}});
    });
    for (int64_t i = 0; i < SHARD; i++) {
        assert_true(isnan(outcome.values[i]));
        assert_near(outcome.values[SHARD + i], (1 + 2 + 3) * (double)(SHARD + i + 1), 0);
        assert_true(isnan(outcome.values[2 * SHARD + i]));
    }
    assert_shard_came_from(outcome, 3, 1, 3);
    assert_int_equal(outcome.bytes_sent, 2 * SHARD_BYTES);
}

/* bf16 has no 257, so 256 + 1 + 1 stays 256. Its 2 + 1 + 1 is exact. */
void sums_of_bf16_round_at_each_hop(void **) {
    enum : uint16_t { ONE = 0x3f80, TWO = 0x4000, FOUR = 0x4080, TWO_TO_THE_8 = 0x4380 };
    const Outcome outcome = on_ranks(3, 2, [](int rank, float *values) {
        uint16_t terms[12];
        for (int i = 0; i < 12; i++) terms[i] = i % 2 ? TWO : TWO_TO_THE_8;
        if (rank != 0) std::fill_n(terms, 12, ONE);
        gpu_upload(gpu, values, terms, sizeof terms);
        run_and_await({{.kind = ALL_REDUCE_BF16, .data = values, .bytes = 12},
                       {.kind = REDUCE_SCATTER_BF16, .data = values + 3, .bytes = 4}});
    });
    const uint16_t sums[] = {TWO_TO_THE_8, FOUR};
    for (const int at : {0, 1, 2, 5}) assert_memory_equal(&outcome.values[at], sums, sizeof sums);
    assert_int_equal(outcome.bytes_sent, 16 + 8);
}

void an_all_gather_works_in_place(void **) {
    const Outcome outcome =
        on_ranks(3, 1, [](int rank, float *values) { run_and_await({all_gather(values, values + rank * SHARD)}); });
    for (int rank = 0; rank < 3; rank++) assert_shard_came_from(outcome, rank, rank, rank);
    assert_int_equal(outcome.bytes_sent, 2 * SHARD_BYTES);
}

void an_all_gather_takes_a_shard_from_elsewhere(void **) {
    const Outcome outcome =
        on_ranks(3, 2, [](int, float *values) { run_and_await({all_gather(values, values + 3 * SHARD)}); });
    for (int rank = 0; rank < 3; rank++) assert_shard_came_from(outcome, rank, rank, 3);
}

void an_all_gather_from_another_ranks_shard_is_refused(void **) {
    assert_caught("not in place", [](int, float *values) { run_and_await({all_gather(values, values + SHARD)}); });
}

void shards_of_other_sizes_are_refused(void **) {
    assert_mismatch_caught([](int rank, float *values) {
        run_and_await({{.kind = REDUCE_SCATTER_FLOATS, .data = values, .bytes = 4 + 4 * rank}});
    });
}

/* Both ranks send first, and the rank between them has nothing to do. */
void sends_progress_together_and_match_in_order(void **) {
    const Outcome outcome = on_ranks(3, 0, [](int rank, float *values) {
        if (rank == 1) return run_and_await({});
        const int peer = 2 - rank;
        run_and_await({on_shard(SEND_BYTES, peer, values, 1), on_shard(SEND_BYTES, peer, values, 0),
                       on_shard(RECEIVE_BYTES, peer, values, 2), on_shard(RECEIVE_BYTES, peer, values, 3)});
    });
    assert_shard_came_from(outcome, 2, 2, 1);
    assert_shard_came_from(outcome, 3, 2, 0);
    assert_int_equal(outcome.bytes_sent, 2 * SHARD_BYTES);
}

void a_rank_may_send_to_itself_and_may_send_nothing(void **) {
    const Outcome outcome = on_two_ranks([](int rank, float *values) {
        const Collective empty = {.kind = SEND_BYTES, .root = 1 - rank, .data = values, .bytes = 0};
        run_and_await({on_shard(RECEIVE_BYTES, rank, values, 0), empty, on_shard(SEND_BYTES, rank, values, 1)});
    });
    assert_shard_came_from(outcome, 0, 0, 1);
    assert_int_equal(outcome.bytes_sent, 0);
}

void a_send_to_itself_without_its_receive_is_refused(void **) {
    assert_caught("sends to itself",
                  [](int rank, float *values) { run_and_await({on_shard(SEND_BYTES, rank, values, 0)}); });
}

void a_receive_of_another_size_is_refused(void **) {
    assert_caught("differ in size", [](int rank, float *values) {
        const Collective send = {.kind = SEND_BYTES, .root = 0, .data = values, .bytes = 4};
        run_and_await({rank == 0 ? on_shard(RECEIVE_BYTES, 1, values, 0) : send});
    });
}

void a_send_among_other_collectives_is_refused(void **) {
    assert_caught("with other collectives", [](int rank, float *values) {
        run_and_await({on_shard(rank == 0 ? RECEIVE_BYTES : SEND_BYTES, 1 - rank, values, 1), all_reduce(values, 1)});
    });
}

} // namespace

int main() {
    if (!sim::nccl_function("ncclGroupEnd")) {
        print_message("SKIPPED: there is no nccl.h\n");
        return 0;
    }
    const CMUnitTest tests[] = {
        gpu_test(an_all_reduce_gives_the_sum),
        gpu_test(an_all_reduce_that_is_not_awaited_does_not),
        gpu_test(other_counts_are_refused),
        gpu_test(other_types_are_refused),
        gpu_test(another_order_is_refused),
        gpu_test(a_reduce_scatter_sums_the_own_shard_and_spoils_the_rest),
        gpu_test(sums_of_bf16_round_at_each_hop),
        gpu_test(an_all_gather_works_in_place),
        gpu_test(an_all_gather_takes_a_shard_from_elsewhere),
        gpu_test(an_all_gather_from_another_ranks_shard_is_refused),
        gpu_test(shards_of_other_sizes_are_refused),
        gpu_test(sends_progress_together_and_match_in_order),
        gpu_test(a_rank_may_send_to_itself_and_may_send_nothing),
        gpu_test(a_send_to_itself_without_its_receive_is_refused),
        gpu_test(a_receive_of_another_size_is_refused),
        gpu_test(a_send_among_other_collectives_is_refused),
    };
    return cmocka_run_group_tests_name("collectives", tests, nullptr, nullptr);
}
