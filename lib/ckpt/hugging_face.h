/* A Hugging Face GPT-2 folder: config.json and model.safetensors. */
#pragma once

#include "ckpt/model_file.h"

bool hugging_face_is_folder(const char *folder);

/* A model whose config asks for something that ours does not do is refused, by naming the key. */
ModelFile *hugging_face_open(const char *folder, Error *err);
