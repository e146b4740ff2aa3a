/* Times a device's operations, beside their arithmetic, their traffic and the least time that those allow. */
#pragma once

#include "base/json.h"
#include "kernels/ops.h"

typedef struct Profile Profile;

/* It may first spend a moment measuring the device's peaks. */
Profile *profile_new(Device *device, Error *err);

/* From the one to the other is a step, in which each operation is waited for and no routine is replayed. Both do
   nothing to a NULL. */
void profile_begin_step(Profile *profile);
void profile_end_step(Profile *profile);

/* The mean of the steps, but for the first of several, which meets cold memory. A table on standard output; or the
   same as members of an object. */
void profile_print(const Profile *profile);
void profile_put(const Profile *profile, Json *object);

void profile_free(Profile *profile);
