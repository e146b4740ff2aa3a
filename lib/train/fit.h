/* Whether a run fits its devices, and if not, what it would take. */
#pragma once

#include "train/trainer.h"

/* Refuses a plan that is larger than the device's memory. The message names the fewest ranks, from those that there
   are, and for them the least ZeRO stage, at which it would fit devices like this one. */
bool trainer_check_fit(const Trainer *trainer, Error *err);
