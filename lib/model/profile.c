/* For a step, the device's table of operations is replaced by one whose entries time the device's own. */
#include "model/profile.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/label.h"
#include "base/memory.h"
#include "base/progress.h"
#include "model/costs.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One line of the table: the totals of one operation. */
typedef struct {
    const char *name;
    double calls, launches, seconds, flops, bytes;
    double floor; /* the seconds that the device's peaks allow at best */
} Line;

enum { MAX_LINES = sizeof(DeviceOps) / sizeof(void (*)(void)) };

struct Profile {
    DeviceOps timed; /* This comes first, so that Device.ops leads back to the Profile. */
    const DeviceOps *untimed;
    Device *device;
    double peak_flops, peak_bandwidth;

    Line lines[MAX_LINES];
    int64_t steps, waits, tallies;
    double step_began, seconds;
    bool dropped_first;
};

/* How things stood when an operation began. */
typedef struct {
    double seconds;
    int64_t launches, tallies;
} Start;

static Start start_of(const Profile *profile) {
    return (Start){.seconds = clock_seconds(), .launches = profile->device->launches, .tallies = profile->tallies};
}

/* Waits for an operation and adds it to its line, unless it was made of others, which have been added to theirs. Each
   name is one string literal, so pointers can be compared. */
static void tally(Profile *profile, const char *name, Cost cost, Start start) {
    Device *device = profile->device;
    if (profile->tallies != start.tallies) return;
    profile->tallies++;
    profile->untimed->wait(device, &(Error){0}); /* A fault shows again in the caller's own wait. */
    Line *line = profile->lines;
    while (line->name && line->name != name) line++;
    line->name = name;
    line->calls++;
    line->seconds += clock_seconds() - start.seconds;
    line->launches += (double)(device->launches - start.launches);
    line->flops += cost.flops;
    line->bytes += cost.bytes;
    if (profile->peak_flops != 0 && profile->peak_bandwidth != 0)
        line->floor += fmax(cost.flops / profile->peak_flops, cost.bytes / profile->peak_bandwidth);
}

/* Each line has an operation's name, its parameters and arguments after the device, and its cost. */
// clang-format off
#define OPERATIONS(X) \
    X(zero, (void *memory, size_t bytes), (memory, bytes), ((Cost){.bytes = (double)bytes})) \
    X(embed, (const Embed *op), (op), cost_of_embed(device, op)) \
    X(embed_backward, (const Embed *op, const EmbedGrad *grad), (op, grad), cost_of_embed_backward(device, op)) \
    X(norm, (const Norm *op), (op), cost_of_sweep(device, norm_sweeps(op), op->tokens * op->width)) \
    X(norm_backward, (const Norm *op, const NormGrad *grad), (op, grad), \
      cost_of_sweep(device, norm_backward_sweeps(op, grad), op->tokens * op->width)) \
    X(to_fp8, (const ToFp8 *op), (op), cost_of_sweep(device, 3, op->tokens * op->width)) \
    X(linear, (const Linear *op), (op), cost_of_linear(device, op)) \
    X(linear_backward, (const Linear *op, const LinearGrad *grad), (op, grad), \
      cost_of_linear_backward(device, op, grad)) \
    X(swiglu, (const Swiglu *op), (op), cost_of_sweep(device, 3, op->tokens * op->width)) \
    X(swiglu_backward, (const Swiglu *op, const SwigluGrad *grad), (op, grad), \
      cost_of_sweep(device, 5, op->tokens * op->width)) \
    X(drop, (const Drop *op), (op), cost_of_sweep(device, 2, op->tokens * op->width)) \
    X(rope, (const Rope *op), (op), cost_of_sweep(device, 2, op->rows * op->length * op->heads * op->head_size)) \
    X(qk_norm, (const QkNorm *op), (op), \
      cost_of_sweep(device, op->x_hat ? 3 : 2, op->tokens * op->heads * op->head_size)) \
    X(qk_norm_backward, (const QkNorm *op, const QkNormGrad *grad), (op, grad), \
      cost_of_sweep(device, 3, op->tokens * op->heads * op->head_size)) \
    X(shortcut, (const Shortcut *op), (op), cost_of_sweep(device, op->overwrites ? 2 : 3, op->tokens * op->width)) \
    X(shortcut_backward, (const Shortcut *op, const ShortcutGrad *grad), (op, grad), \
      cost_of_sweep(device, 4, op->tokens * op->width)) \
    X(gate, (const Gate *op), (op), cost_of_sweep(device, 3, op->rows * op->length * op->groups * op->size)) \
    X(gate_backward, (const Gate *op, const GateGrad *grad), (op, grad), \
      cost_of_sweep(device, 3, op->rows * op->length * op->groups * op->size)) \
    X(prepare_qkv, (const PrepareQkv *op), (op), cost_of_sweep(device, 1, prepare_qkv_traffic(op, false))) \
    X(prepare_qkv_backward, (const PrepareQkv *op, const PrepareQkvGrad *grad), (op, grad), \
      cost_of_sweep(device, 1, prepare_qkv_traffic(op, true))) \
    X(attention, (const Attention *op), (op), cost_of_attention(device, op)) \
    X(attention_backward, (const Attention *op, const AttentionGrad *grad), (op, grad), \
      cost_of_attention_backward(device, op)) \
    X(head_loss, (const Head *op, const HeadLoss *loss), (op, loss), cost_of_head_loss(device, op, loss)) \
    X(accumulate, (const Accumulate *op), (op), ((Cost){.bytes = (double)accumulate_bytes(op, device->dtype_size)})) \
    X(sum_squares, (double *sum, const float *values, int64_t count), (sum, values, count), \
      ((Cost){.bytes = (double)count * sizeof *values})) \
    X(adamw, (const AdamW *op), (op), cost_of_adamw(device, op)) \
    X(muon, (const Muon *op), (op), cost_of_muon(device, op)) \
    X(start_collectives, (const Collective *collectives, int64_t count), (collectives, count), (Cost){0})
// clang-format on

/* This defines timed_embed, timed_norm and so on, each of which calls the device's own and then tallies it. */
#define SPREAD(...) __VA_ARGS__
#define DEFINE_TIMED(name, parameters, arguments, cost)                                                                \
    static void timed_##name(Device *device, SPREAD parameters) {                                                      \
        Profile *profile = (Profile *)device->ops;                                                                     \
        const Start start = start_of(profile);                                                                         \
        profile->untimed->name(device, SPREAD arguments);                                                              \
        tally(profile, #name, cost, start);                                                                            \
    }
OPERATIONS(DEFINE_TIMED)

static void timed_await_collectives(Device *device) {
    Profile *profile = (Profile *)device->ops;
    const Start start = start_of(profile);
    profile->untimed->await_collectives(device);
    tally(profile, "await_collectives", (Cost){0}, start);
}

static bool counted_wait(Device *device, Error *err) {
    Profile *profile = (Profile *)device->ops;
    profile->waits++;
    return profile->untimed->wait(device, err);
}

/* The operations inside a CUDA graph could not be timed one by one. */
static void begin_no_graph(Device *device, uint64_t name) {}
static void end_no_graph(Device *device) {}

Profile *profile_new(Device *device, Error *err) {
    Profile *profile = memory_new(1, sizeof *profile, err);
    if (!profile) return NULL;
    *profile = (Profile){.timed = *device->ops,
                         .untimed = device->ops,
                         .device = device,
                         .peak_flops = device->peak_flops,
                         .peak_bandwidth = device->peak_bandwidth};
#define INSTALL(name, ...) profile->timed.name = timed_##name;
    OPERATIONS(INSTALL)
    profile->timed.await_collectives = timed_await_collectives;
    profile->timed.wait = counted_wait;
    profile->timed.begin_graph = begin_no_graph;
    profile->timed.end_graph = end_no_graph;
    if (device->ops->measure_peaks) device->ops->measure_peaks(device, &profile->peak_flops, &profile->peak_bandwidth);
    return profile;
}

void profile_begin_step(Profile *profile) {
    if (!profile) return;

    /* The first step meets cold memory, so it is forgotten once there is a second. */
    if (profile->steps && !profile->dropped_first) {
        memset(profile->lines, 0, sizeof profile->lines);
        profile->steps = 0;
        profile->waits = 0;
        profile->seconds = 0;
        profile->dropped_first = true;
    }
    profile->untimed->wait(profile->device, &(Error){0});
    profile->device->ops = &profile->timed;
    profile->step_began = clock_seconds();
}

void profile_end_step(Profile *profile) {
    if (!profile) return;
    profile->device->ops = profile->untimed;
    profile->seconds += clock_seconds() - profile->step_began;
    profile->steps++;
}

static void add_line(Line *to, const Line *line, double factor) {
    to->calls += factor * line->calls;
    to->launches += factor * line->launches;
    to->flops += factor * line->flops;
    to->bytes += factor * line->bytes;
    to->seconds += factor * line->seconds;
    to->floor += factor * line->floor;
}

/* Fills `means` with a step's mean for each operation, in the order of their first calls, then for the time between
   them, and last for the whole step. Returns how many lines that makes. */
static int list_means(const Profile *profile, Line means[MAX_LINES]) {
    Line step = {.name = "step"};
    int count = 0;
    for (; profile->lines[count].name; count++) {
        means[count] = (Line){.name = profile->lines[count].name};
        add_line(&means[count], &profile->lines[count], 1 / (double)profile->steps);
        add_line(&step, &means[count], 1);
    }
    means[count] = (Line){.name = "between", .seconds = profile->seconds / (double)profile->steps - step.seconds};
    add_line(&step, &means[count], 1);
    means[count + 1] = step;
    return count + 2;
}

void profile_print(const Profile *profile) {
    Line means[MAX_LINES];
    const int count = list_means(profile, means);
    const Line *step = &means[count - 1];
    printf("The mean of %s on %s, with %s in each.\n", label_counted(profile->steps, "step").text,
           profile->device->description, label_counted(profile->waits / profile->steps, "wait").text);
    if (step->floor != 0)
        printf("Floors are at %.0f GFLOP/s and %.0f GB/s.\n", profile->peak_flops / 1e9, profile->peak_bandwidth / 1e9);
    printf("%-20s %6s %8s %10s %6s %10s %10s %10s\n", "operation", "calls", "launches", "ms", "share", "GFLOP", "MB",
           "floor ms");
    for (const Line *line = means; line < means + count; line++) {
        printf("%-20s %6.0f %8.0f %10.2f %5.1f%% %10.2f %10.1f %10s\n", line->name, line->calls, line->launches,
               line->seconds * 1e3, 100 * line->seconds / step->seconds, line->flops / 1e9, line->bytes / 1e6,
               line->floor != 0 ? path_of("%.2f", line->floor * 1e3).text : "-");
    }
}

static void put_line(Json *lines, const Line *line) {
    Json *entry = json_object_new_object();
    json_put_real(entry, "calls", line->calls);
    json_put_real(entry, "launches", line->launches);
    json_put_real(entry, "seconds", line->seconds);
    json_put_real(entry, "flops", line->flops);
    json_put_real(entry, "bytes", line->bytes);
    json_put_real(entry, "floor_seconds", line->floor != 0 ? line->floor : NAN);
    json_put(lines, line->name, entry);
}

void profile_put(const Profile *profile, Json *object) {
    /* Another operation may do the work of one of these. It then has no calls, but keeps its key for scripts. */
    static const char *const FUSED[] = {"drop", "rope", "qk_norm", "qk_norm_backward", "shortcut", "shortcut_backward"};
    Line means[MAX_LINES];
    Json *lines = json_object_new_object();
    const int count = list_means(profile, means);
    for (const Line *line = means; line < means + count; line++) put_line(lines, line);
    for (int i = 0; i < COUNT_OF(FUSED); i++) {
        if (!json_object_object_get(lines, FUSED[i])) put_line(lines, &(Line){.name = FUSED[i]});
    }
    json_put(object, "profile", lines);
    json_put_real(object, "waits", (double)profile->waits / (double)profile->steps);
    json_put_real(object, "peak_flops", profile->peak_flops != 0 ? profile->peak_flops : NAN);
    json_put_real(object, "peak_bandwidth", profile->peak_bandwidth != 0 ? profile->peak_bandwidth : NAN);
}

void profile_free(Profile *profile) { free(profile); }
