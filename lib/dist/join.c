/* How ranks come together, and how they part.

   A process is one of three things. It may be the only rank. It may be one of several that a launcher started. Or, on a
   machine with several GPUs and no launcher, it may be the parent that starts a rank for each and only waits for them.
   Several ranks join in three stages: each opens its device, and starts MPI if it needs it; rank 0 sends the others the
   communicator's unique id; and all initialise the communicator with that id. */
#include "dist/ranks.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/progress.h"
#include "dist/binding.h"
#include "dist/rendezvous.h"
#include "dist/spawn.h"
#include "dist/watchdog.h"

#include <stdlib.h>
#include <unistd.h>

enum { DEFAULT_TIMEOUT_SECONDS = 600 };

static double timeout_of(const RankRequest *request) {
    return request->options->timeout != 0 ? request->options->timeout : DEFAULT_TIMEOUT_SECONDS;
}

/* Without --gpus, every visible GPU gets a rank, unless something calls for a single one. */
static int default_world_size(const RankRequest *request, const Launch *launch) {
    const bool launcher_chose_one = launch->kind != LAUNCHED_ALONE && launch->kind != LAUNCHED_BY_SLURM;
    if (launcher_chose_one || request->pipe || request->device->kind == DEVICE_CPU) return 1;
    Error why = {0};
    const int found = spawn_count_gpus(&why);
    if (found && *why.message) warning("using only one GPU: %s", why.message);
    return found ? found : 1;
}

static bool check_gpu_count(const RankRequest *request, int asked, Error *err) {
    if (request->device->kind == DEVICE_CPU)
        return fail_usage(err, "--gpus does not go with --device cpu; mpirun -n %d starts ranks on the CPU", asked);
    Error why = {0};
    const int found = spawn_count_gpus(&why);
    if (asked <= found) return true;
    if (*why.message) return fail(err, "--gpus %d: %s", asked, why.message);
    return fail(err, "--gpus %d, but this machine shows %s", asked, label_counted(found, "GPU").text);
}

/* The world size is 0 under a launcher that leaves it to MPI to tell. */
static bool choose_world_size(const RankRequest *request, const Launch *launch, int *world_size, Error *err) {
    const int gpus = (int)request->options->gpus;
    if (launch->world_size != 1) {
        *world_size = launch->world_size;
        if (!gpus) return true;
        return fail_usage(err, "%s has started the ranks, one for each GPU, so leave --gpus out", launch->name);
    }
    *world_size = gpus ? gpus : default_world_size(request, launch);
    if (gpus <= 1 || request->only_plans) return true;
    return check_gpu_count(request, gpus, err);
}

/* `local_size` is how many ranks share this machine. */
static bool start_mpi(Ranks *ranks, int *local_size, Error *err) {
    Launch *launch = &ranks->launch;
    ranks->mpi = mpi_load(err);
    if (!ranks->mpi) return fail_at(err, "started by %s, but ", launch->name);
    Communicator comm;
    if (!ranks->mpi->start(&comm, local_size, err)) return false;
    if (launch->world_size && comm.world_size != launch->world_size) {
        return fail(err,
                    "%s started %d ranks, but MPI sees %d; launch with the mpirun of the MPI that lmpipe was built "
                    "with, or with srun --mpi=pmix",
                    launch->name, launch->world_size, comm.world_size);
    }
    ranks->rank = comm.rank;
    ranks->world_size = comm.world_size;
    if (!launch->world_size) launch->local_rank = comm.rank % *local_size;
    return true;
}

/* Ranks on one machine share its memory and, unless the launcher has bound them, its processors. */
static int64_t threads_of(const DeviceOptions *options, int local_size) {
    if (options->threads || local_size == 1) return options->threads;
    return binding_threads(local_size);
}

static bool open_device(Ranks *ranks, DeviceOptions options, int local_size, Error *err) {
    options.index = ranks->launch.local_rank;
    options.threads = threads_of(&options, local_size);
    if (ranks->launch.kind == LAUNCHED_BY_US) options.kind = DEVICE_CUDA;
    ranks->device = device_open(&options, &ranks->kind, err);
    if (!ranks->device) return false;
    if (ranks->device->uses_host_memory) ranks->device->memory_bytes /= local_size;
    return true;
}

/* For a rank of srun's or torchrun's that has no GPU, for that `reason`. The others would wait for it in vain if they
   had theirs, and MPI would end the process with a complaint of its own if it had no PMI. */
static bool check_may_use_cpu(const Launch *launch, DeviceKind asked, const char *reason, Error *err) {
    if (asked == DEVICE_AUTO && launch->node_gpus)
        return fail(err, "srun gave this machine's ranks %s, but %s; --device cpu does without them",
                    label_counted(launch->node_gpus, "GPU").text, reason);
    if (launch->has_pmi) return true;
    return fail(err,
                "%s started %d ranks, but on the CPU they can only be joined by MPI; launch with %s (the CPU was "
                "chosen because %s)",
                launch->name, launch->world_size, launch->kind == LAUNCHED_BY_SLURM ? "srun --mpi=pmix" : "mpirun",
                reason);
}

/* Under srun and torchrun, ranks on GPUs do without MPI. So each tries its own GPU first, and touches no other. */
static bool open_gpu_or_start_mpi(Ranks *ranks, DeviceOptions options, Error *err) {
    Error no_gpu = {0};
    options.index = ranks->launch.local_rank;
    ranks->device = device_open_gpu(&options, &no_gpu);
    ranks->kind = ranks->device ? DEVICE_CUDA : DEVICE_CPU;
    if (ranks->device) return true;
    if (!check_may_use_cpu(&ranks->launch, options.kind, no_gpu.message, err)) return false;

    /* This is said now, since MPI may never return. */
    if (options.kind == DEVICE_AUTO)
        warning("rank %d takes the CPU: %s; if you mean that, pass --device cpu", ranks->rank, no_gpu.message);
    int local_size;
    if (!start_mpi(ranks, &local_size, err)) return false;
    options.threads = threads_of(&options, local_size);
    ranks->device = device_open_cpu(&options, no_gpu.message, err);
    if (!ranks->device) return false;
    ranks->device->memory_bytes /= local_size;
    return true;
}

static bool open_device_of_rank(Ranks *ranks, const DeviceOptions *options, Error *err) {
    const LauncherKind launcher = ranks->launch.kind;
    int local_size = 1;
    if (launcher == LAUNCHED_BY_MPI) {
        if (!start_mpi(ranks, &local_size, err)) return false;
    } else if (launcher != LAUNCHED_BY_US && options->kind != DEVICE_CUDA) {
        return open_gpu_or_start_mpi(ranks, *options, err);
    }
    return open_device(ranks, *options, local_size, err);
}

/* For what the ranks must tell each other before their devices have a communicator. */
static bool run_by_mpi(const Ranks *ranks, const Collective *collective, Error *err) {
    ranks->mpi->start_collectives(collective, 1);
    ranks->mpi->await_collectives();
    return ranks->mpi->check(err);
}

/* Under --device auto, a rank that finds no GPU takes the CPU, and could never join the others' NCCL. */
static bool check_same_device_kind(Ranks *ranks, Error *err) {
    double on_gpus = ranks->kind == DEVICE_CUDA;
    const Collective sum = {.kind = ALL_REDUCE_DOUBLES, .data = &on_gpus, .bytes = sizeof on_gpus};
    if (!run_by_mpi(ranks, &sum, err)) return false;
    if (on_gpus == 0 || on_gpus == ranks->world_size) return true;
    ranks->failed_together = true;
    return fail(err, "only %.0f of the %d ranks found a GPU; --device cuda says why", on_gpus, ranks->world_size);
}

/* Rank 0 makes the communicator's unique id. It reaches the others by MPI if there is any, and else through files. */
static bool share_unique_id(Ranks *ranks, Communicator *comm, Error *err) {
    if (ranks->rank == 0 && !ranks->device->ops->comm_unique_id(ranks->device, comm, err)) return false;
    if (!ranks->mpi) {
        if (!path_exists(ranks->folder.text)) ranks->made_folder = true;
        return rendezvous_share_id(ranks->folder.text, &ranks->launch, comm, err);
    }
    const Collective broadcast = {.kind = BROADCAST_BYTES, .root = 0, .data = comm->id, .bytes = sizeof comm->id};
    return run_by_mpi(ranks, &broadcast, err) && check_same_device_kind(ranks, err);
}

/* It ends with a first all-reduce, so that a broken network shows now and not in a step. */
static bool init_communicator(Ranks *ranks, Error *err) {
    Device *device = ranks->device;
    Communicator comm = {.rank = ranks->rank, .world_size = ranks->world_size, .given_up = watchdog_expired};
    if (!share_unique_id(ranks, &comm, err)) return false;
    if (!device->ops->comm_init(device, &comm, err)) return false;
    ranks->buffer = device->ops->reserve(device, RANKS_BUFFER_BYTES, err);
    if (!ranks->buffer) return false;

    double present = 1;
    if (!ranks_all_reduce(ranks, &present, 1, err)) return false;
    if (present == ranks->world_size) return true;
    return fail(err, "a sum of one from each of %d ranks gave %g", ranks->world_size, present);
}

static bool join(Ranks *ranks, const RankRequest *request, Error *err) {
    ranks->rank = ranks->launch.rank;
    ranks->world_size = ranks->launch.world_size;
    if (!watchdog_start(ranks->rank, ranks->world_size, timeout_of(request), ranks->step, err)) return false;
    watchdog_arm();

    /* The other ranks may still warn about their own device. After that, rank 0 speaks for all. */
    const bool is_quiet = ranks->rank != 0;
    if (is_quiet) messages_set_quiet(is_quiet);
    if (!open_device_of_rank(ranks, request->device, err)) return false;
    binding_warn(&ranks->launch, ranks->kind, request->device->threads);
    messages_mute(is_quiet);
    return init_communicator(ranks, err);
}

/* Returns in each child once it has joined the others, and in the parent once all of them have ended. */
static bool spawn_and_join(Ranks *ranks, const RankRequest *request, int world_size, Error *err) {
    if (!request->folder) {
        ranks->folder = path_join(folder_for_temporaries(), "lmpipe-XXXXXX");
        if (!mkdtemp(ranks->folder.text)) return fail_system(err, "cannot create %s", ranks->folder.text);
        ranks->made_folder = true;
    }
    if (!spawn_ranks(world_size, timeout_of(request), &ranks->launch, &ranks->step, &ranks->status, err)) return false;
    const bool is_parent = ranks->launch.kind != LAUNCHED_BY_US;
    return is_parent || join(ranks, request, err);
}

bool ranks_start(Ranks *ranks, const RankRequest *request, Error *err) {
    *ranks = (Ranks){.world_size = 1, .launch = LAUNCH_ALONE, .own_step = NO_STEP, .step = &ranks->own_step};
    const Launch *launch = &ranks->launch;
    if (!request->options->alone && !launch_detect(&ranks->launch, err)) return false;
    int world_size;
    if (!choose_world_size(request, launch, &world_size, err)) return false;
    if (world_size != 1 && request->pipe)
        return fail_usage(err, "several ranks cannot all read %s; put it in a file", request->pipe);

    if (world_size == 1 || request->only_plans) {
        ranks->world_size = (int)max64(1, world_size);
        if (launch->rank != 0) return true; /* Under a launcher, rank 0 makes the plan for all. */
        if (!open_device(ranks, *request->device, 1, err)) return false;
        binding_warn(launch, ranks->kind, request->device->threads);
        return true;
    }
    ranks->folder = path_of("%s", request->folder ? request->folder : ".");
    if (launch->world_size == 1) return spawn_and_join(ranks, request, world_size, err);

    /* The other launchers give each launch an id of its own, so their machines may spell a model's path differently. */
    for (int i = 0; launch->kind == LAUNCHED_BY_TORCHRUN && i < request->model_count; i++)
        launch_add_to_tag(&ranks->launch, request->models[i]);
    return join(ranks, request, err);
}

/* mpirun kills every rank once one has exited with an error, and rank 0 has yet to print the cause. Finalising waits
   for all ranks, so after a failure it is left until then. */
static void finish_mpi(const MpiModule *mpi, bool ok) {
    if (ok || atexit(mpi->finish) != 0) mpi->finish();
}

bool ranks_leave(Ranks *ranks, bool ok, Error *err) {
    /* Ranks that all know how the job ended pass a last barrier, so that none goes while another still needs it. */
    bool together = ok || ranks->failed_together;
    if (together) {
        double nothing = 0;
        Error barrier_error;
        const bool passed = ranks_all_reduce(ranks, &nothing, 1, &barrier_error);
        if (ok && !passed) {
            *err = barrier_error;
            ok = false;
            together = false;
        }
    }
    watchdog_arm();
    if (ranks->device) ranks->device->ops->comm_destroy(ranks->device, together);
    if (together && ranks->mpi) finish_mpi(ranks->mpi, ok);

    const bool has_peers = ranks->world_size != 1 && ranks->launch.world_size != 1;
    if (together || !has_peers) return ok;

    /* This rank failed by itself, so nobody else can say why. */
    const bool is_muted = false;
    messages_mute(is_muted);
    if (*ranks->step == NO_STEP) return fail_at(err, "rank %d: ", ranks->rank);
    return fail_at(err, "rank %d, step %ld: ", ranks->rank, (long)*ranks->step);
}

void ranks_finish(Ranks *ranks) {
    if (ranks->buffer) ranks->device->ops->release(ranks->device, ranks->buffer, RANKS_BUFFER_BYTES);
    device_close(ranks->device);
    if (ranks->made_folder) rmdir(ranks->folder.text); /* This removes only a folder that is still empty. */
    if (!watchdog_expired()) watchdog_stop();
}
