/* Collectives, as far as one process can test them. */
#include "model/device.h"
#include "tests/ops/harness.h"

static bool never(void) { return false; }

static void a_communicator_of_one_gets_its_own_values_back(void **state) {
    if (device->uses_host_memory) skip(); /* The CPU uses MPI, which a process can start only once. */
    Error err;
    Communicator comm = {.rank = 0, .world_size = 1, .given_up = never};
    Device *own = open_device_under_test(0);
    assert_ok(own->ops->comm_unique_id(own, &comm, &err), err);
    assert_ok(own->ops->comm_init(own, &comm, &err), err);
    float sent[4096];
    float back[COUNT_OF(sent)];

    /* From the ninth part on, a float's low half is 0, so both halves are sound as bf16. */
    for (int i = 0; i < COUNT_OF(sent); i++) sent[i] = i < 2048 ? (float)i + 0.5F : (float)(i % 256);
    char *memory = own->ops->reserve(own, sizeof sent, &err);
    const int64_t part = 1024;
    const Collective collectives[] = {
        {.kind = ALL_REDUCE_FLOATS, .data = memory, .bytes = part},
        {.kind = ALL_REDUCE_DOUBLES, .data = memory + part, .bytes = part},
        {.kind = ALL_REDUCE_BF16, .data = memory + 8 * part, .bytes = part},
        {.kind = REDUCE_SCATTER_FLOATS, .data = memory + 2 * part, .bytes = part},
        {.kind = REDUCE_SCATTER_BF16, .data = memory + 9 * part, .bytes = part},
        {.kind = BROADCAST_BYTES, .root = 0, .data = memory + 3 * part, .bytes = part},
        {.kind = ALL_GATHER_BYTES, .data = memory + 4 * part, .bytes = part, .from = memory + 5 * part}};
    const Collective to_itself[] = {{.kind = RECEIVE_BYTES, .root = 0, .data = memory + 6 * part, .bytes = part},
                                    {.kind = SEND_BYTES, .root = 0, .data = memory + 7 * part, .bytes = part}};
    own->ops->upload(own, memory, sent, sizeof sent);
    own->ops->start_collectives(own, collectives, COUNT_OF(collectives));
    own->ops->start_collectives(own, to_itself, COUNT_OF(to_itself));
    own->ops->await_collectives(own);
    own->ops->download(own, back, memory, sizeof back);
    assert_ok(own->ops->wait(own, &err), err);
    char *expected = (char *)sent;
    memcpy(expected + 4 * part, expected + 5 * part, part);
    memcpy(expected + 6 * part, expected + 7 * part, part);
    assert_memory_equal(back, expected, sizeof sent);
    own->ops->comm_destroy(own, /* together */ true);
    assert_ok(own->ops->wait(own, &err), err);
    own->ops->release(own, memory, sizeof sent);
    device_close(own);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(a_communicator_of_one_gets_its_own_values_back),
};

const TestList COLLECTIVE_TESTS = {.tests = TESTS, .count = COUNT_OF(TESTS)};
