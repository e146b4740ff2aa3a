#include "ckpt/inspect.h"

#include "base/arith.h"
#include "text/chat_template.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The mean, standard deviation and range are those of the finite values. */
typedef struct {
    double mean, std, min, max;
    int64_t non_finite;
} Statistics;

static Statistics statistics_of(const float *values, int64_t count) {
    double sum = 0;
    double min = INFINITY;
    double max = -INFINITY;
    int64_t finite = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i])) continue;
        finite++;
        sum += values[i];
        if (values[i] < min) min = values[i];
        if (values[i] > max) max = values[i];
    }
    const double mean = sum / (double)finite;
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        if (isfinite(values[i])) squares += (values[i] - mean) * (values[i] - mean);
    }
    return (Statistics){
        .mean = mean, .std = sqrt(squares / (double)finite), .min = min, .max = max, .non_finite = count - finite};
}

static Json *describe_tensor(const Param *param, const Statistics *statistics) {
    Json *json = json_object_new_object();
    json_put_text(json, "name", param->name);
    json_put(json, "shape", json_new_integers(param->shape, param->rank));
    json_put_real(json, "mean", statistics->mean);
    json_put_real(json, "std", statistics->std);
    json_put_real(json, "min", statistics->min);
    json_put_real(json, "max", statistics->max);
    json_put_int(json, "non_finite", statistics->non_finite);
    return json;
}

Json *inspect_config(const ModelConfig *model, const Json *training) {
    Json *config = json_object_new_object();
    model_config_put(model, config);
    if (!training) return config;
    json_object_iter entry;
    json_object_object_foreachC(training, entry) { json_put(config, entry.key, json_object_get(entry.val)); }
    return config;
}

static Json *describe_file(const ModelFile *file) {
    Json *report = json_object_new_object();
    json_put_text(report, "path", file->path.text);
    json_put_text(report, "format", file->format);
    json_put(report, "step", file->step < 0 ? NULL : json_object_new_int64(file->step));
    json_put_int(report, "parameters", file->params.parameters);
    json_put_text(report, "tokenizer", vocab_label(&file->vocab).text);
    if (file->vocab.chat_template) json_put_text(report, "chat_template", chat_template_label(&file->vocab).text);
    json_put(report, "config", inspect_config(&file->config, file->training));
    if (file->training) json_put_hex(report, "data_digest", file->data_digest);
    Json *parent = json_get(file->state, "parent", json_type_object);
    if (parent) json_put(report, "parent", json_object_get(parent));
    return report;
}

static bool describe_weights(ModelFile *file, Json *report, Error *err) {
    float *values = memory_new((size_t)file->params.largest, sizeof *values, err);
    if (!values) return false;
    Json *tensors = json_object_new_array();
    Json *non_finite_tensors = json_object_new_array();
    uint64_t digest = 0;
    int64_t non_finite = 0;
    bool ok = true;
    for (int64_t i = 0; ok && i < file->params.count; i++) {
        const Param *param = &file->params.items[i];
        ok = model_file_weights(file, param, values, err);
        digest = weights_digest_add(digest, param, values);
        const Statistics statistics = statistics_of(values, param->count);
        json_object_array_add(tensors, describe_tensor(param, &statistics));
        non_finite += statistics.non_finite;
        if (statistics.non_finite) json_object_array_add(non_finite_tensors, json_object_new_string(param->name));
    }
    json_put_hex(report, "weights_digest", digest);
    json_put_int(report, "non_finite", non_finite);
    json_put(report, "non_finite_tensors", non_finite_tensors);
    json_put(report, "tensors", tensors);
    free(values);
    return ok;
}

Json *inspect_model(ModelFile *file, InspectDetail detail, Error *err) {
    Json *report = describe_file(file);
    if (!describe_weights(file, report, err)) {
        json_free(report);
        return NULL;
    }
    if (detail == INSPECT_SUMMARY) json_object_object_del(report, "tensors");
    return report;
}

/* Prints a line for each member. Objects, and the report's own arrays, have sections of their own. */
static void print_members(const Json *object, int indent) {
    enum { KEY_COLUMNS = 16 };
    json_object_iter entry;
    json_object_object_foreachC(object, entry) {
        const json_type type = json_object_get_type(entry.val);
        if (type == json_type_null || type == json_type_object || (type == json_type_array && !indent)) continue;
        printf("%*s%-*s ", indent, "", KEY_COLUMNS - indent, entry.key);
        switch (type) {
        case json_type_int: puts(label_count(json_object_get_int64(entry.val)).text); break;
        case json_type_string: puts(json_object_get_string(entry.val)); break;
        default: puts(json_line(entry.val));
        }
    }
}

static void print_tensors(const Json *tensors) {
    static const char *const COLUMNS[] = {"mean", "std", "min", "max"};
    printf("\n%-36s %-14s", "tensor", "shape");
    for (int column = 0; column < COUNT_OF(COLUMNS); column++) printf(" %11s", COLUMNS[column]);
    putchar('\n');
    for (size_t i = 0; i < json_object_array_length(tensors); i++) {
        const Json *tensor = json_object_array_get_idx(tensors, i);
        printf("%-36s %-14s", json_get_text(tensor, "name"), json_line(json_get(tensor, "shape", json_type_array)));
        for (int column = 0; column < COUNT_OF(COLUMNS); column++) {
            double value = NAN;
            json_get_real(tensor, COLUMNS[column], &value);
            printf(" %11.4g", value);
        }
        int64_t non_finite;
        if (json_get_int(tensor, "non_finite", 1, INT64_MAX, &non_finite))
            printf("  %s not finite", label_count(non_finite).text);
        putchar('\n');
    }
}

void inspect_print(const Json *report) {
    print_members(report, 0);
    const Json *non_finite = json_get(report, "non_finite_tensors", json_type_array);
    for (size_t i = 0; i < json_object_array_length(non_finite); i++)
        printf("  NOT FINITE     %s\n", json_object_get_string(json_object_array_get_idx(non_finite, i)));
    const Json *parent = json_get(report, "parent", json_type_object);
    if (parent) {
        puts("parent");
        print_members(parent, 2);
    }
    puts("config");
    print_members(json_get(report, "config", json_type_object), 2);

    const Json *tensors = json_get(report, "tensors", json_type_array);
    if (tensors) print_tensors(tensors);
}
