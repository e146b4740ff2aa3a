/* Arrays that exist twice, on the device under test and in doubles on the host. The harness reaches the device only
   through ops.h, so the same tests serve any back end. */
#pragma once

#include "kernels/ops.h"
#include "tests/check.h"

/* The device under test, and a way to open another like it. */
extern Device *device;
Device *open_device_under_test(int threads);

/* A test is a series of cases, each an operation at one shape:

       if (!begin_case("linear: %ld tokens", tokens)) return;
       ... make arrays, call the device, work out the host's values, expect_matches ...
       end_case();

   The name seeds the case's values and heads its failures. begin_case returns false for a case that an earlier process
   has run; see driver.c. end_case checks the guard zones and frees every array. */
__attribute__((warn_unused_result)) bool begin_case(const char *format, ...) PRINTF_LIKE(1);
void end_case(void);

typedef struct {
    void *on_device; /* between guard zones that must stay untouched; on the CPU, before a page that cannot be read */
    double *host;
    int64_t count;
    size_t size; /* of an element on the device */
} Array;

/* An input, or a gradient that is added to: the same seeded values, of about this size, on both sides. The elements of
   a tensor are in the device's dtype. */
Array random_tensor(int64_t count, double size);
Array random_floats(int64_t count, double size);

/* An output: zeros on the host and NaN on the device, so that whatever is not written shows. */
Array output_tensor(int64_t count);
Array output_floats(int64_t count);

/* The device's address of one element. */
void *element_of(Array array, int64_t index);

/* Views of an array whose tokens each have their q, then their k, then their v. */
typedef struct {
    Heads q, k, v;
} QkvViews;
QkvViews views_of(Array qkv, int64_t first_token, int64_t heads, int64_t kv_heads, int64_t head_size);

/* Ids below `limit`, which are written to `ids` too. */
const int32_t *random_ids(int32_t *ids, int64_t count, int64_t limit);

/* Bytes that last until the end of the case. */
const void *copy_to_device(const void *bytes, size_t size);

/* Sends the host's values again, after a test has changed them. */
void upload(Array array);

/* Gives the device exactly the workspace that it asks for, full of NaN. */
void provide_workspace(Extent extent);

/* The extent of a training pass over one row, in which the MLP and the vocabulary both have `outputs`. */
Extent training_extent(int64_t tokens, int64_t width, int64_t outputs);

/* What the device would keep of a value that it stored in its dtype. */
double round_to_dtype(double value);

/* Tolerances, as fractions of an array's largest value. Outside fp32, random tensors have only the digits of a bf16, so
   that their products are exact in every precision, and most results are EXACT: as close as short float sums allow.
   ROUNDED is for a result that is made from values which the device has rounded to its dtype. */
#define EXACT 1e-5
#define ROUNDED rounded_tolerance()
double rounded_tolerance(void);

/* For a GEMM of FP8 operands. Hopper's tensor cores keep only about 14 bits of a sum of them. */
#define FP8_SUM 1e-3

/* `tolerance`, or more if a GEMM's sum of this many terms can be further off in some order of summation. */
double after_sum_of(int64_t terms, double tolerance);

/* Reports a failure, and goes on, unless every element is within `tolerance` of the host's. */
#define expect_matches(array, tolerance) expect_matches_named(array, tolerance, #array)
void expect_matches_named(Array array, double tolerance, const char *name);

/* The same, unless at least this share of the elements equal the host's. */
void expect_mostly_equal(Array array, double share, const char *name);

typedef struct {
    const struct CMUnitTest *tests;
    int count;
} TestList;

extern const TestList MEMORY_TESTS, EMBEDDING_TESTS, NORM_TESTS, LINEAR_TESTS, ATTENTION_TESTS, KV_CACHE_TESTS,
    HEAD_TESTS, POINTWISE_TESTS, ADAMW_TESTS, MUON_TESTS, COLLECTIVE_TESTS, MODEL_TESTS, PREPARE_QKV_TESTS, GATE_TESTS,
    FP8_TESTS;
