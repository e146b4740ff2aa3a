/* Hugging Face folders of GPT-2 or Llama: config.json, safetensors in one file or several, and a tokenizer. */
#pragma once

#include "ckpt/model_file.h"

/* In config.json, it is "none" for bare ids, which would otherwise be taken for GPT-2's. */
#define HF_TOKENIZER_KEY "lmpipe_tokenizer"

bool hugging_face_is_folder(const char *folder);
ModelFile *hugging_face_open(const char *folder, Error *err);

/* If the folder's weights are pickled, adds the command that converts them to the message. Returns false. */
bool hugging_face_explain_pickle(const char *folder, Error *err);

/* config.json is written last, so a folder that has it is whole. */
bool hugging_face_export(ModelFile *file, const char *folder, Dtype dtype, Error *err);
