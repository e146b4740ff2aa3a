/* Collectives, as far as one process can test them. */
#include "base/arith.h"
#include "model/device.h"
#include "tests/ops/harness.h"

static bool never(void) { return false; }

static void a_team_of_one_gets_its_own_values_back(void **state) {
    if (device->uses_host_memory) skip(); /* its team is MPI's, which a process can start only once */
    Error err;
    Team team = {0, 1, .given_up = never};
    Device *own = open_device_under_test(0);
    assert_ok(own->ops->name_team(own, &team, &err) && own->ops->join(own, &team, &err), err);
    float sent[4096], back[COUNT_OF(sent)];
    for (int i = 0; i < COUNT_OF(sent); i++) sent[i] = (float)i + 0.5F;
    char *memory = own->ops->reserve(own, sizeof sent, &err);
    const int64_t third = 4096;
    const Transfer transfers[] = {{SUM_FLOATS, EVERY_RANK, memory, third},
                                  {SUM_DOUBLES, 0, memory + third, third},
                                  {COPY_BYTES, 0, memory + 2 * third, third}};
    own->ops->upload(own, memory, sent, sizeof sent);
    own->ops->exchange(own, transfers, COUNT_OF(transfers));
    own->ops->settle(own, false);
    own->ops->download(own, back, memory, sizeof back);
    assert_ok(own->ops->wait(own, &err), err);
    assert_memory_equal(back, sent, sizeof sent);
    own->ops->leave(own, true);
    assert_ok(own->ops->wait(own, &err), err);
    own->ops->release(own, memory, sizeof sent);
    device_close(own);
}

static const struct CMUnitTest TESTS[] = {cmocka_unit_test(a_team_of_one_gets_its_own_values_back)};

const TestList TEAM_TESTS = {TESTS, COUNT_OF(TESTS)};
