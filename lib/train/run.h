/* One invocation of train, and the files that share its work:

     run.c       starts up, stage by stage        resume.c    finds the checkpoint or model to start from
     resolve.c   gives every option its value     no_effect.c warns of options that cannot act
     rows.c      describes the rows of data       identity.c  refuses a folder that holds another run
     summary.c   prints the plan                  folder.c    keeps the run folder's files
     loop.c      takes the steps, and ends        monitor.c   runs validation, tasks and samples
     record.c    logs steps and writes metrics    saving.c    writes checkpoints
     parent.c    starts a branch from its parent  place.c     finds a branch's place in the data
     depth.c     has the rules of --depth         pruning.c   removes old checkpoints
     loading.c   fills in the weights and the optimizer's state
     verifying.c shares the reading of a checkpoint among the ranks
     first_batch.c  spells out the rows of the first step

   The step itself is in step.c. */
#pragma once

#include "base/progress.h"
#include "ckpt/run_folder.h"
#include "data/dataset.h"
#include "text/bpe.h"
#include "train/contrastive.h"
#include "train/held_folder.h"
#include "train/metrics.h"
#include "train/resolve.h"
#include "train/trainer.h"

#define CONFIG_NAME "resolved.conf"

typedef struct {
    double started;
    OptionSources sources;
    TrainOptions options;
    const char *preset_reason;
    Dataset data;                                   /* It is empty in a dry run without data. */
    Documents documents[SPLIT_COUNT][MAX_PORTIONS]; /* Those of each source, if rows start with them. */
    ChatRows chats[SPLIT_COUNT][MAX_PORTIONS];      /* Those of each source of conversations. */
    Vocab vocab; /* The data's, with the chat template of the start if the data has none. It owns nothing. */
    Bpe *bpe;    /* It is NULL for bare ids. */
    Contrastive *contrastive; /* NULL unless a retriever is being trained. Then `data` has no shards. */
    Ranks ranks;
    Trainer trainer;

    /* Where the run starts. */
    ModelFile *resumed, *init; /* At most one is open. */
    bool leaves_parent;        /* The run is a branch without a checkpoint yet, so `resumed` is its parent's. */
    ModelFile *superseded;     /* The folder's newest checkpoint, if --resume-from passes over it. */
    Json *generation;          /* That of `resumed` or `init`, if the data has the same tokenizer; or NULL. */
    int64_t first_step;
    RunState state;

    /* The loop sets these. */
    int64_t last_step; /* The run's last step, or the one after which --stop-after pauses it. */
    Progress progress;

    /* The run folder. Only rank 0 has it open. */
    File lock; /* A folder that exists is locked before it is read. `folder` later takes the lock over. */
    HeldFolder folder;
    Metrics metrics;
    FILE *log; /* It writes to memory, at `early_log`, until the folder is open. */
    char *early_log;
    size_t early_size;

    /* What has gone wrong with watching the run. None of it stops the training. */
    bool task_is_left_out[TEXT_LIST_MAX], prompts_are_left_out; /* The preset names them, but they cannot be run. */
    bool watch_was_cut;    /* A signal or --max-time interrupted a validation, a task or sampling. */
    bool lacks_validation; /* The latest one that was due has failed, or was interrupted. */
    bool output_has_failed, log_has_failed;
    bool has_trouble;
    Error trouble;
} Run;

/* Does all of train. Sets `status` to EXIT_PAUSED if a signal or --max-time left the run unfinished, and in a process
   that only launched the ranks, to theirs. For train-retriever, `contrastive` is not NULL. */
bool train(const Settings *command_line, Contrastive *contrastive, int *status, Error *err);

/* Rank 0 looks, and tells the others. */
bool run_find_start(Run *run, Error *err);

/* Rank 0 verifies checkpoints with this verifier, and then calls run_end_verifying. Until then the others are in
   run_help_verifying, which leaves the last checkpoint open as `resumed` if it was sound. */
Verifier run_verifier(Run *run);
bool run_end_verifying(Run *run, Error *err);
bool run_help_verifying(Run *run, Error *err);

/* Under --branch-from, puts the parent's options under the user's. Each process does so, before it opens the data. */
bool run_inherit_options(Run *run, Error *err);

/* Rank 0 opens the parent's checkpoint as `resumed`, and makes its state the branch's. */
bool run_open_parent(Run *run, Error *err);

/* These three are for a run that leaves its parent. The first refuses one that has no step to take, and starts a
   cool-down from a constant rate at once. The second sets the state's origin, on rank 0. */
bool run_fit_branch_schedule(Run *run, Error *err);
bool run_place_branch(Run *run, const RowOrder *order, Error *err);
bool run_save_parent_metrics(const Run *run, const char *folder, Error *err);

/* Fills in the weights, and for a resumed run the optimizer's moments and the counters too. All ranks call it. */
bool run_load_state(Run *run, Error *err);

/* Describes the rows of training, and sets `rows` to those of one epoch. */
bool run_make_order(Run *run, RowOrder *order, int64_t *rows, Error *err);
void run_warn_of_long_conversations(const Run *run);
bool run_check_enough_data(const Run *run, Error *err);

/* The share of a source's training tokens that --align-documents keeps. */
double run_share_in_aligned_rows(const Run *run, int source);

/* The validation split, in rows of the kind that the run trains on. To pad them, it must once read the whole split.
   All ranks call it, and it fails on all or none. */
bool run_validation_mix(Run *run, Mix *mix, Error *err);

/* How often this many steps go through the source that is repeated most; NaN without data. */
double run_passes(const Run *run, int64_t steps);

/* On standard output for a dry run, and otherwise in the log. */
void run_show_plan(const Run *run);

/* Refuses a branch whose model or optimizer cannot go on from its parent's. */
bool run_check_parent(Run *run, Error *err);

/* Refuses a folder that holds another run. */
bool run_check_folder(Run *run, Error *err);

/* Creates and locks the folder, sees that it has room for a checkpoint, saves the config and the first batch, and opens
   the log and the metrics. */
bool run_open_folder(Run *run, Error *err);

/* Appends the rows of the first step as text. */
bool run_describe_first_batch(Run *run, Buffer *text, Error *err);

/* Follows the folder if it has been moved, makes it again if it has been removed, and puts back the config, the log and
   the metrics if they are gone. No save may be under way. It fails only if there is no folder to be had. */
bool run_tend_folder(Run *run, Error *err);

/* Removes the checkpoints that --keep does not keep, but for that of `best_step`. Call it once the newest has been
   synced, so that a sound one always stays. Those that are not this run's are neither counted nor removed. */
bool run_prune(const Run *run, int64_t best_step, Error *err);

/* Rank 0 writes a line of metrics, and all ranks release it. Lines that the disk refuses are kept, and at the end
   run_flush_metrics tries them a last time. */
void run_record(Run *run, Json *line);
void run_flush_metrics(Run *run);

/* Records a step that took so many seconds in the metrics, on the progress bar and, if that is due, in the log. */
void run_record_step(Run *run, int64_t step, const StepResult *result, double seconds);

/* Warns that something which was asked for could not be done. Training goes on, and train exits with 1 at its end. */
void run_note_trouble(Run *run, const Error *trouble);

/* Whether this step completes a multiple of `every` steps, or the run. If `every` is 0, none does. */
bool run_is_due(const Run *run, int64_t step, int64_t every);

/* Finds out now whether the validation and the tasks have their data, and whether the prompts can be used. What the
   user has newly asked for is refused if not. What only the preset names is left out, and a run that is under way is
   not held up by what it had before. All ranks call it. */
bool run_check_monitors(Run *run, Error *err);

/* Whether --eval-stride matters to any of the tasks. */
bool run_tasks_use_stride(const Run *run);

/* Runs the validation, the tasks and the sampling that are due after this step. If one fails or is interrupted, the
   trainer's state is marked `unwatched`. It fails only if the ranks can no longer talk. */
bool run_watch(Run *run, int64_t step, Error *err);
bool run_watch_is_due(const Run *run, int64_t step);

/* The training loop. */
bool run_steps(Run *run, int *status, Error *err);
