/* The `loss` task: on a folder of shards, a token stream or plain text. */
#include "base/arith.h"
#include "base/checksum.h"
#include "base/filekind.h"
#include "data/shards.h"
#include "data/stream.h"
#include "eval/loss.h"
#include "eval/task.h"
#include "text/corpus.h"

#include <math.h>
#include <string.h>
#include <sys/stat.h>

/* A stream or a text is gathered in memory, laid out as shard would lay it out. */
typedef struct {
    Shards shards;
    Ids ids;
    int32_t end_of_text;
    int64_t wanted;
    bool in_document;
    Tokens tokens;
    uint64_t checksum;
} LossData;

static bool gather(void *context, const int32_t *ids, int64_t count, bool last, Error *err) {
    LossData *data = context;
    bool starts = !data->in_document && ids_count(&data->ids) < data->wanted;
    data->in_document = !last;
    return ids_append(&data->ids, &data->end_of_text, starts, err) &&
           ids_append(&data->ids, ids, min64(count, data->wanted - ids_count(&data->ids)), err);
}

static bool gather_record(void *context, const Record *record, Error *err) {
    return gather(context, record->ids, record->count, record->last, err);
}

static bool read_stream(LossData *data, const ModelFile *file, char *path, Error *err) {
    StreamReader *reader = stream_reader_open(&path, 1, err);
    if (reader) data->end_of_text = stream_reader_vocab(reader)->end_of_text;
    bool ok = reader && model_file_accepts(file, stream_reader_vocab(reader), path, err) &&
              stream_reader_drain(reader, gather_record, data, err);
    stream_reader_close(reader);
    return ok;
}

static bool read_text(LossData *data, const ModelFile *file, char *path, Error *err) {
    CorpusJob job = {.tokenizer = tokenizer_new(&file->vocab, err), .sink = gather, .context = data};
    data->end_of_text = file->vocab.end_of_text;
    bool ok = job.tokenizer ? corpus_tokenize(&job, &path, 1, &(CorpusCounts){0}, err)
                            : fail_at(err, "%s: ", file->path.text);
    tokenizer_free(job.tokenizer);
    return ok;
}

static bool read_shards(LossData *data, const ModelFile *file, const char *folder, Error *err) {
    if (!shards_open(&data->shards, folder, err) ||
        !model_file_accepts(file, &data->shards.manifest.vocab, folder, err))
        return false;
    bool has_validation = data->shards.manifest.splits[SPLIT_VAL].tokens > 0;
    if (!has_validation) warning("%s has no validation split, so this scores its training split", folder);
    data->tokens = shards_tokens(&data->shards, has_validation ? SPLIT_VAL : SPLIT_TRAIN);
    data->checksum = manifest_digest(&data->shards.manifest);
    return true;
}

static bool read_data(LossData *data, const ModelFile *file, Path path, Error *err) {
    if (path_is_folder(path.text)) return read_shards(data, file, path.text, err);
    /* A pipe cannot be looked at and then read again, so it is taken to be a stream, as between the other tools. */
    struct stat status;
    const char *kind = NULL;
    bool piped = strcmp(path.text, "-") == 0 || (stat(path.text, &status) == 0 && !S_ISREG(status.st_mode));
    if (!piped && !file_kind_at(path.text, &kind, err)) return false;
    bool stream = piped || kind == file_kind(STREAM_MAGIC, STREAM_MAGIC_SIZE);
    if (!(stream ? read_stream : read_text)(data, file, path.text, err)) return false;
    data->tokens = tokens_in_memory(ids_data(&data->ids), ids_count(&data->ids));
    data->checksum = checksum(data->ids.bytes.data, data->ids.bytes.size, 0);
    return true;
}

/* Without --data: the shards that a checkpoint was trained on. */
static const char *data_path(const TaskJob *job, Error *err) {
    if (job->options->data) return job->options->data;
    const Json *list = json_get(job->file->training, "shards", json_type_array);
    const char *trained_on = list ? json_object_get_string(json_object_array_get_idx(list, 0)) : NULL;
    if (trained_on && path_is_folder(trained_on)) return trained_on;
    return fail_usage(err, "the loss task needs --data: a folder of shards, a token stream or a text file"), NULL;
}

static bool score_data(const TaskJob *job, const LossData *data, Json *result, Error *err) {
    const int64_t context = job->file->config.context, stride = job->options->stride ? job->options->stride : context;
    if (stride > context)
        return fail_usage(err, "--stride must be at most the model's context, %lld", (long long)context);
    ModelUse use = {
        MODEL_SCORES,
        min64(max64(context, job->device->pass_tokens), round_up(data->tokens.count, context) * (context / stride)),
        context};
    LoadedModel loaded;
    LossScore score;
    Progress progress = progress_start(30);
    bool ok = loaded_model_new(&loaded, job->file, use, job->device, err) &&
              loss_score(loaded.model, &data->tokens, (LossWindows){context, stride, data->wanted - 1}, &progress,
                         &score, err);
    loaded_model_free(&loaded);
    if (!ok) return false;
    json_put_int(result, "items", score.targets);
    json_put_real(result, "loss", score.mean);
    json_put_real(result, "loss_stderr", score.standard_error);
    json_put_real(result, "perplexity", exp(score.mean));
    json_put_int(result, "stride", stride);
    return true;
}

static bool run(const TaskJob *job, Json *result, Error *err) {
    const char *path = data_path(job, err);
    LossData data = {.wanted = job->options->limit ? job->options->limit + 1 : INT64_MAX};
    bool ok = path && read_data(&data, job->file, path_of("%s", path), err) &&
              (data.tokens.count >= 2 || fail(err, "%s holds no text to score", path));
    if (ok && !job->options->data && data.checksum != job->file->data_digest) {
        ok = fail(err, "%s no longer holds the data that this model was trained on; name the data with --data", path);
    }
    if (ok) {
        json_put_text(result, "data", path);
        json_put_hex(result, "data_checksum", data.checksum);
    }
    ok = ok && score_data(job, &data, result, err);
    shards_close(&data.shards);
    ids_free(&data.ids);
    return ok;
}

const Task LOSS_TASK = {"loss", "windows", run};
