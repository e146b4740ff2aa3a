#include "ckpt/tensor_sums.h"

#include "base/arith.h"
#include "base/checksum.h"

#include <stdlib.h>
#include <string.h>

enum { BUFFER_FLOATS = 1 << 18 };

uint64_t sum_of_words(const float *values, int64_t count) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, &values[i], sizeof word);
        sum += word;
    }
    return sum;
}

static bool read_through(float *buffer, XXH3_state_t *state, File *file, const StoredTensor *tensor, TensorSums *sums,
                         Error *err) {
    *sums = (TensorSums){0};
    XXH3_64bits_reset(state);
    for (int64_t done = 0; done < tensor->count; done += BUFFER_FLOATS) {
        const int64_t count = min64(BUFFER_FLOATS, tensor->count - done);
        const int64_t offset = tensor->start + done * dtype_size(tensor->dtype);
        if (!dtype_read(file, offset, tensor->dtype, buffer, count, err)) return false;
        XXH3_64bits_update(state, buffer, (size_t)count * sizeof *buffer);
        sums->word_sum += sum_of_words(buffer, count);
    }
    sums->checksum = XXH3_64bits_digest(state);
    return true;
}

bool tensor_sums_read(File *file, const StoredTensor *tensor, TensorSums *sums, Error *err) {
    XXH3_state_t *state = XXH3_createState();
    if (!state) return fail(err, "out of memory");
    float *buffer = memory_new((size_t)min64(BUFFER_FLOATS, tensor->count), sizeof *buffer, err);
    const bool ok = buffer && read_through(buffer, state, file, tensor, sums, err);
    free(buffer);
    XXH3_freeState(state);
    return ok;
}

bool reader_takes(Reader reader, int64_t offset, int64_t size, int64_t total) {
    const int64_t middle = offset + size / 2;
    return middle / ceil_div(total, reader.world_size) == reader.rank;
}
