#include "ckpt/hugging_face.h"

#include "base/arith.h"
#include "text/bpe.h"

#include <stdlib.h>
#include <string.h>

/* transformers' Conv1D layers hold their matrices as (inputs, outputs): the transpose of ours. */
static const struct {
    const char *name;
    bool transposed;
} TENSORS[PARAM_KINDS] = {
    [TOKEN_TABLE] = {"wte.weight", false},
    [POSITION_TABLE] = {"wpe.weight", false},
    [ATTENTION_NORM_WEIGHT] = {"ln_1.weight", false},
    [ATTENTION_NORM_BIAS] = {"ln_1.bias", false},
    [QKV_WEIGHT] = {"attn.c_attn.weight", true},
    [QKV_BIAS] = {"attn.c_attn.bias", false},
    [PROJECT_WEIGHT] = {"attn.c_proj.weight", true},
    [PROJECT_BIAS] = {"attn.c_proj.bias", false},
    [MLP_NORM_WEIGHT] = {"ln_2.weight", false},
    [MLP_NORM_BIAS] = {"ln_2.bias", false},
    [EXPAND_WEIGHT] = {"mlp.c_fc.weight", true},
    [EXPAND_BIAS] = {"mlp.c_fc.bias", false},
    [CONTRACT_WEIGHT] = {"mlp.c_proj.weight", true},
    [CONTRACT_BIAS] = {"mlp.c_proj.bias", false},
    [FINAL_NORM_WEIGHT] = {"ln_f.weight", false},
    [FINAL_NORM_BIAS] = {"ln_f.bias", false},
};

/* Keys that change what a model computes, and the values, as JSON, that we read. An absent key is GPT-2's way. */
static const struct {
    const char *key, *accepted;
} FIXED[] = {
    {"model_type", "\"gpt2\""},
    {"activation_function", "\"gelu\" or \"gelu_new\" or \"gelu_fast\" or \"gelu_pytorch_tanh\""},
    {"scale_attn_weights", "true"},
    {"tie_word_embeddings", "true"},
    {"add_cross_attention", "false"},
};

bool hugging_face_is_folder(const char *folder) { return path_exists(path_join(folder, "config.json").text); }

static bool read_config(ModelConfig *config, const Json *json, Error *err) {
    for (int i = 0; i < COUNT_OF(FIXED); i++) {
        Json *value;
        if (json_object_object_get_ex(json, FIXED[i].key, &value) && !strstr(FIXED[i].accepted, json_line(value))) {
            return fail(err, "%s is %.60s, but lmpipe reads only %s", FIXED[i].key, json_line(value),
                        FIXED[i].accepted);
        }
    }
    *config = model_config_gpt2(12, 12, 768, 1024, vocab_gpt2().size); /* transformers' defaults */
    const char *const keys[] = {"n_layer", "n_head", "n_embd", "n_positions", "vocab_size", "n_inner"};
    int64_t *const fields[] = {&config->layers,  &config->heads, &config->width,
                               &config->context, &config->vocab, &config->mlp_width};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        if (fields[i] == &config->mlp_width) config->mlp_width = 4 * config->width;
        if (json_object_object_get(json, keys[i]) && !json_get_int(json, keys[i], 1, INT32_MAX, fields[i])) {
            return fail(err, "%s is not a positive whole number", keys[i]);
        }
    }
    const char *activation = json_get_text(json, "activation_function");
    config->activation = activation && strcmp(activation, "gelu") == 0 ? MLP_GELU : MLP_GELU_TANH;
    config->scale_by_layer =
        json_object_get_boolean(json_get(json, "scale_attn_by_inverse_layer_idx", json_type_boolean));
    json_get_real(json, "layer_norm_epsilon", &config->norm_epsilon);
    return model_config_check(config, err);
}

/* Sets `same` to whether a map of spelled tokens to ids numbers them as `vocab` does. */
static bool numbers_alike(const Vocab *vocab, const Json *ids, bool *same, Error *err) {
    Bpe *bpe = bpe_new(vocab, err);
    if (!bpe) return false;
    int32_t agreeing = 0;
    json_object_iter entry;
    json_object_object_foreachC(ids, entry) {
        agreeing += bpe_find_spelled(bpe, (Span){entry.key, strlen(entry.key)}) == json_object_get_int(entry.val);
    }
    *same = agreeing >= vocab->size - 1; /* end-of-text may be listed elsewhere */
    bpe_free(bpe);
    return true;
}

/* The tokenizer is that of merges.txt, or GPT-2's without one. Many models keep GPT-2's shape but number their tokens
   otherwise; where the folder shows that, they get bare ids, and not text that would be silently wrong. */
static bool read_vocab(ModelFile *file, const Json *config, Error *err) {
    const char *folder = file->path.text;
    Path merges = path_join(folder, "merges.txt"), plain = path_join(folder, "vocab.json"),
         fast = path_join(folder, "tokenizer.json");
    file->vocab = vocab_gpt2();
    if (path_exists(merges.text) && !vocab_load_merges(&file->vocab, merges.text, err)) return false;
    bool known = file->vocab.size <= file->config.vocab, is_plain = path_exists(plain.text);
    if (known && (is_plain || path_exists(fast.text))) {
        Json *json = json_load(is_plain ? plain.text : fast.text, err);
        const Json *ids =
            is_plain ? json : json_get(json_get(json, "model", json_type_object), "vocab", json_type_object);
        known = false;
        bool ok = json && (!ids || numbers_alike(&file->vocab, ids, &known, err));
        json_free(json);
        if (!ok) return false;
    }
    if (known) return true;
    int64_t end_of_text = file->config.vocab - 1;
    json_get_int(config, "eos_token_id", 0, end_of_text, &end_of_text);
    vocab_free(&file->vocab);
    file->vocab = (Vocab){VOCAB_NONE, (int32_t)file->config.vocab, (int32_t)end_of_text, NULL};
    return true;
}

static bool find_tensor(const ModelFile *file, const Param *param, StoredTensor *tensor, Error *err) {
    const char *prefix = safetensors_has(&file->tensors, "transformer.wte.weight") ? "transformer." : "";
    Path name = param->layer == NO_LAYER
                    ? path_of("%s%s", prefix, TENSORS[param->kind].name)
                    : path_of("%sh.%lld.%s", prefix, (long long)param->layer, TENSORS[param->kind].name);
    const int64_t swapped[] = {param->shape[1], param->shape[0]};
    return safetensors_find(&file->tensors, name.text, param->rank,
                            TENSORS[param->kind].transposed ? swapped : param->shape, tensor, err);
}

static bool read_tensor(ModelFile *file, const char *state, const Param *param, float *values, Error *err) {
    enum { BAND = 16 }; /* stored rows per sweep: a cache line of each row that is written */
    StoredTensor tensor;
    if (!find_tensor(file, param, &tensor, err)) return false;
    if (!TENSORS[param->kind].transposed) return safetensors_read(&file->tensors, &tensor, values, err);

    const int64_t outputs = param->shape[0], inputs = param->shape[1];
    float *stored = memory_new((size_t)param->count, sizeof *stored, err);
    bool ok = stored && safetensors_read(&file->tensors, &tensor, stored, err);
    for (int64_t first = 0; ok && first < inputs; first += BAND) {
        for (int64_t out = 0; out < outputs; out++) {
            for (int64_t in = first; in < min64(first + BAND, inputs); in++)
                values[out * inputs + in] = stored[in * outputs + out];
        }
    }
    free(stored);
    return ok;
}

static bool open_tensors(ModelFile *file, Error *err) {
    Path path = path_join(file->path.text, "model.safetensors");
    if (!path_exists(path.text)) {
        return fail(err,
                    "%s has no model.safetensors. Weights that are pickled or in several files become one with "
                    "transformers' save_pretrained(DIR, max_shard_size=\"100GB\")",
                    file->path.text);
    }
    bool ok = safetensors_open(&file->tensors, path.text, err) && params_new(&file->params, &file->config, err);
    StoredTensor tensor;
    for (int64_t i = 0; ok && i < file->params.count; i++) ok = find_tensor(file, &file->params.items[i], &tensor, err);
    return ok;
}

ModelFile *hugging_face_open(const char *folder, Error *err) {
    ModelFile *file = memory_new(1, sizeof *file, err);
    if (!file) return NULL;
    *file = (ModelFile){.path = path_of("%s", folder),
                        .format = "huggingface",
                        .step = -1,
                        .read = read_tensor,
                        .tensors.file = FILE_CLOSED};
    Path path = path_join(folder, "config.json");
    Json *config = json_load(path.text, err);
    bool ok = config && (read_config(&file->config, config, err) || fail_at(err, "%s: ", path.text)) &&
              open_tensors(file, err) && read_vocab(file, config, err);
    json_free(config);
    if (!ok) model_file_close(file);
    return ok ? file : NULL;
}
