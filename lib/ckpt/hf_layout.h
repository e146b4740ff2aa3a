/* How transformers describes and names the two families that lmpipe has in common with it. */
#pragma once

#include "base/file.h"
#include "model/params.h"

typedef enum { HF_GPT2, HF_LLAMA } HfFamily;

bool hf_read_config(const Json *json, HfFamily *family, ModelConfig *config, Error *err);

/* Refuses a model that neither family can express, naming the option. Adds the keys of config.json to `json`. */
bool hf_write_config(const ModelConfig *config, HfFamily *family, Json *json, Error *err);

/* One of our tensors is some of theirs, one above the other, each perhaps transposed. */
typedef struct {
    Path name;
    int64_t shape[2], count;
    bool transposed;
} HfTensor;

/* False once `part` is past the last. A model that was saved without its head has names without a `prefixed` start. */
bool hf_tensor(HfFamily family, const Param *param, int part, bool prefixed, HfTensor *tensor);

/* `from` is (rows, columns). The rows of `to` lie `stride` apart. */
void hf_transpose(float *to, int64_t stride, const float *from, int64_t rows, int64_t columns);
