/* Summing a tensor that lies in a file, through a small buffer, and sharing that work among processes. */
#pragma once

#include "ckpt/safetensors.h"

/* Both are of the values as F32. */
typedef struct {
    uint64_t checksum;
    uint64_t word_sum; /* as sum_of_words gives it */
} TensorSums;

bool tensor_sums_read(File *file, const StoredTensor *tensor, TensorSums *sums, Error *err);

/* Adds up the values' bits as 32-bit integers. Unlike a checksum, the total is the same however they are cut up. */
uint64_t sum_of_words(const float *values, int64_t count);

/* One of several processes that read a file's tensors between them. */
typedef struct {
    int rank, world_size;
} Reader;

/* Each reader has an equal range of the file's data, and takes the tensors whose middles lie in it. The three sizes may
   be in bytes or in values. */
bool reader_takes(Reader reader, int64_t offset, int64_t size, int64_t total);
