/* llm.c's model files; ckpt-convert(1) has the layout. */
#pragma once

#include "ckpt/model_file.h"

/* By its first bytes. */
bool llmc_is_file(const char *path);
ModelFile *llmc_open(const char *path, Error *err);
bool llmc_export(ModelFile *file, const char *path, Dtype dtype, Error *err);
