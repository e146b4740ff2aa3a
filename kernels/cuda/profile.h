/* The device's time in each kernel, measured with events when LMPIPE_CUDA_PROFILE is set.
   Otherwise these do nothing. */
#pragma once

#include "kernels/cuda/gpu.h"

void profile_start(Gpu *gpu);

/* Once the stream is idle. */
void profile_collect(Gpu *gpu);
void profile_report(Gpu *gpu);

/* What is queued while one of these lives is counted under `name`. */
class Timed {
  public:
    Timed(Gpu *on, const char *name);
    ~Timed();

  private:
    Gpu *gpu;
};
