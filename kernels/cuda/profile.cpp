#include "kernels/cuda/profile.h"

#include <algorithm>
#include <stdlib.h>
#include <string.h>
#include <vector>

struct Profile {
    struct Total {
        const char *name;
        long long calls;
        double milliseconds;
    };

    std::vector<Total> totals;
    std::vector<const char *> pending; /* name i lies between events 2i and 2i + 1 */
    std::vector<cudaEvent_t> events;

    ~Profile() {
        for (cudaEvent_t event : events) cudaEventDestroy(event);
    }
};

static void record(Gpu *gpu, size_t index) {
    std::vector<cudaEvent_t> &events = gpu->profile->events;
    cudaEvent_t event;
    if (index == events.size() && gpu_check(gpu, cudaEventCreate(&event), "profiling")) events.push_back(event);
    if (!gpu->failed) gpu_check(gpu, cudaEventRecord(events[index], gpu->stream), "profiling");
}

Timed::Timed(Gpu *on, const char *name) : gpu(on) {
    if (!gpu->profile) return;
    record(gpu, 2 * gpu->profile->pending.size());
    gpu->profile->pending.push_back(name);
}

Timed::~Timed() {
    if (gpu->profile) record(gpu, 2 * gpu->profile->pending.size() - 1);
}

void profile_start(Gpu *gpu) {
    if (getenv("LMPIPE_CUDA_PROFILE")) gpu->profile = std::make_shared<Profile>();
}

void profile_collect(Gpu *gpu) {
    if (!gpu->profile) return;
    auto &totals = gpu->profile->totals;
    const cudaEvent_t *pair = gpu->profile->events.data();
    for (const char *name : gpu->profile->pending) {
        float milliseconds = 0;
        gpu_check(gpu, cudaEventElapsedTime(&milliseconds, pair[0], pair[1]), "profiling");
        pair += 2;
        auto total = std::find_if(totals.begin(), totals.end(),
                                  [&](const auto &other) { return strcmp(other.name, name) == 0; });
        if (total == totals.end()) total = totals.insert(total, {name, 0, 0});
        total->calls++;
        total->milliseconds += milliseconds;
    }
    gpu->profile->pending.clear();
}

void profile_report(Gpu *gpu) {
    if (!gpu->profile) return;
    auto &totals = gpu->profile->totals;
    std::stable_sort(totals.begin(), totals.end(),
                     [](const auto &a, const auto &b) { return a.milliseconds > b.milliseconds; });
    for (const Profile::Total &total : totals)
        gpu->warn("%-28s %8lld calls %12.3f ms", total.name, total.calls, total.milliseconds);
}
