#include "kernels/cuda/tuning.h"

#include <algorithm>
#include <math.h>
#include <vector>

int Tuning::choice_for(const std::string &shape) const {
    const auto found = choices.find(shape);
    return found == choices.end() ? 0 : found->second;
}

std::string Tuning::text() const {
    std::string line;
    for (const auto &[shape, choice] : choices) line += " " + shape + "=" + std::to_string(choice);
    return line.empty() ? line : maker + ":" + line;
}

bool Tuning::adopt(const std::string &line) {
    choices.clear();
    for (size_t at = maker.size(), end; (end = line.find('=', at)) != std::string::npos; at = end + 1) {
        const size_t begin = line.find_last_not_of("0123456789,", end - 1) + 1;
        const int choice = line[end + 1] - '0';
        if (begin < end && choice >= 0 && choice < MOST_CANDIDATES) choices[line.substr(begin, end - begin)] = choice;
    }
    if (text() == line) return true;
    choices.clear();
    return false;
}

/* The candidates take turns, so that a drifting clock favours none. Each timed run follows an untimed one, which loads
   its kernel and keeps the card busy while the host queues the next. */
int fastest_of(Gpu *gpu, int count, const std::function<bool(int)> &start) {
    constexpr int ROUNDS = 3;
    std::vector<float> least(count, INFINITY);
    cudaEvent_t marks[2] = {};
    for (cudaEvent_t &mark : marks) gpu_check(gpu, cudaEventCreate(&mark), "tuning");
    const auto mark = [&](int which) { return gpu_check(gpu, cudaEventRecord(marks[which], gpu->stream), "tuning"); };
    for (int turn = 0; turn < ROUNDS * count && !gpu->failed; turn++) {
        const int candidate = turn % count;
        float milliseconds;
        if (start(candidate) && mark(0) && start(candidate) && mark(1) && gpu_synchronise(gpu) &&
            gpu_check(gpu, cudaEventElapsedTime(&milliseconds, marks[0], marks[1]), "tuning"))
            least[candidate] = fminf(least[candidate], milliseconds);
    }
    for (cudaEvent_t event : marks) {
        if (event) cudaEventDestroy(event);
    }
    return (int)(std::min_element(least.begin(), least.end()) - least.begin());
}
