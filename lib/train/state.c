#include "train/state.h"

#include <math.h>

enum { FIRST_SCALE = 1 << 11, MOST_SCALE = 1 << 30, CLEAN_STEPS_TO_DOUBLE = 1000 };

/* A spike is measured against about this many of the latest updates. */
enum { MEMORY_STEPS = 20 };

/* The numbers that every checkpoint has. An option table serves to write and read them by name. */
#define FIELD(type, name) OPTION(RunState, type, name, #name, "", "", .max = 1e300)
static const Option FIELDS[] = {
    FIELD(COUNT, updates),      FIELD(COUNT, skipped_data), FIELD(COUNT, skips_in_row), FIELD(REAL, usual_loss),
    FIELD(REAL, usual_norm),    FIELD(REAL, loss_scale),    FIELD(COUNT, clean_steps),  FIELD(REAL, val_loss),
    FIELD(REAL, best_val_loss), FIELD(COUNT, best_step),    FIELD(COUNT, branch),       {0},
};

static Json *parent_json(const Parent *parent) {
    Json *json = json_object_new_object();
    json_put_text(json, "path", parent->path.text);
    json_put_int(json, "step", parent->step);
    json_put_hex(json, "weights_digest", parent->weights_digest);
    return json;
}

static Json *origin_json(const RowOrigin *origin) {
    Json *sources = json_object_new_array();
    for (int i = 0; i < origin->count; i++) {
        Json *source = json_object_new_object();
        json_put_int(source, "taken", origin->sources[i].taken);
        json_put_int(source, "shuffle_key", origin->sources[i].shuffle_key);
        json_object_array_add(sources, source);
    }
    Json *json = json_object_new_object();
    json_put_int(json, "step", origin->step);
    json_put(json, "sources", sources);
    return json;
}

Json *state_json(const RunState *state, const char *tuning) {
    Json *json = json_object_new_object();
    options_put(FIELDS, state, 0, json);
    if (state->unwatched) json_put_flag(json, "unwatched", state->unwatched);
    if (state->rows_end_in_eot) json_put_flag(json, "rows_end_in_eot", state->rows_end_in_eot);
    if (state->init_digest) json_put_hex(json, "init_digest", state->init_digest);
    if (state->branch_digest) json_put_hex(json, "branch_digest", state->branch_digest);
    if (*state->parent.path.text) json_put(json, "parent", parent_json(&state->parent));
    if (state->origin.step) json_put(json, "origin", origin_json(&state->origin));
    if (tuning) json_put_text(json, "tuning", tuning);
    return json;
}

const char *state_tuning(const Json *json) { return json_get_text(json, "tuning"); }

/* These two remove the key that they read. One that is absent gives false, or 0. */
static bool take_flag(Json *json, const char *key) {
    const bool flag = json_object_get_boolean(json_get(json, key, json_type_boolean));
    json_object_object_del(json, key);
    return flag;
}

static uint64_t take_digest(Json *json, const char *key) {
    uint64_t digest;
    if (!json_get_hex(json, key, &digest)) digest = 0;
    json_object_object_del(json, key);
    return digest;
}

/* These two give zeros for NULL, and return false for a value of another form. */
static bool read_parent(const Json *json, Parent *parent) {
    *parent = (Parent){0};
    if (!json) return true;
    const char *path = json_get_text(json, "path");
    if (!path) return false;
    parent->path = path_of("%s", path);
    return json_get_int(json, "step", 0, (int64_t)MAX_STEPS, &parent->step) &&
           json_get_hex(json, "weights_digest", &parent->weights_digest);
}

static bool read_origin(const Json *json, RowOrigin *origin) {
    *origin = (RowOrigin){0};
    if (!json) return true;
    const Json *sources = json_get(json, "sources", json_type_array);
    if (!sources || json_object_array_length(sources) > MAX_PORTIONS) return false;
    origin->count = (int)json_object_array_length(sources);
    for (int i = 0; i < origin->count; i++) {
        const Json *source = json_object_array_get_idx(sources, (size_t)i);
        if (!json_get_int(source, "taken", 0, INT64_MAX / 2, &origin->sources[i].taken)) return false;
        if (!json_get_int(source, "shuffle_key", 0, MAX_PORTIONS, &origin->sources[i].shuffle_key)) return false;
    }
    return json_get_int(json, "step", 0, INT64_MAX, &origin->step);
}

bool state_from_json(RunState *state, const Json *json, Error *err) {
    if (!read_parent(json_object_object_get(json, "parent"), &state->parent))
        return fail(err, "the parent in its state is malformed");
    if (!read_origin(json_object_object_get(json, "origin"), &state->origin))
        return fail(err, "the origin in its state is malformed");

    Json *rest = NULL;
    if (json_object_deep_copy((Json *)json, &rest, NULL) != 0) return fail(err, "out of memory");
    state->unwatched = take_flag(rest, "unwatched");
    state->rows_end_in_eot = take_flag(rest, "rows_end_in_eot");
    state->init_digest = take_digest(rest, "init_digest");
    state->branch_digest = take_digest(rest, "branch_digest");
    json_object_object_del(rest, "tuning");
    json_object_object_del(rest, "parent");
    json_object_object_del(rest, "origin");

    /* A key that is still unknown could change what the run does next, so it is refused. */
    const bool ok = options_get(FIELDS, state, rest, err);
    json_free(rest);
    if (!ok) return fail_at(err, "its state may need a newer lmpipe: ");
    return true;
}

void state_fit_precision(RunState *state, Precision precision) {
    if (precision != PRECISION_FP16) {
        state->loss_scale = 0;
    } else if (state->loss_scale == 0) {
        state->loss_scale = FIRST_SCALE;
    }
}

static bool is_spike(const RunState *state, double value, double usual, double factor) {
    return factor != 0 && state->updates >= SETTLING_STEPS && value > factor * usual;
}

static const char *reason_to_skip(const RunState *state, const TrainOptions *options, double loss, double grad_norm) {
    if (!isfinite(loss) || !isfinite(grad_norm)) return "not finite";
    if (is_spike(state, loss, state->usual_loss, options->loss_spike)) return "loss spike";
    if (is_spike(state, grad_norm, state->usual_norm, options->norm_spike)) return "gradient spike";
    return NULL;
}

static void grow_loss_scale(RunState *state) {
    state->clean_steps++;
    if (state->clean_steps != CLEAN_STEPS_TO_DOUBLE) return;
    state->loss_scale = fmin(MOST_SCALE, 2 * state->loss_scale);
    state->clean_steps = 0;
}

const char *state_judge(RunState *state, const TrainOptions *options, double loss, double grad_norm) {
    /* Overflow is how the loss scale finds its level, so it does not count toward --max-skips. */
    if (!isfinite(grad_norm) && state->loss_scale > 1) {
        state->loss_scale /= 2;
        state->clean_steps = 0;
        return "overflow";
    }
    const char *reason = reason_to_skip(state, options, loss, grad_norm);
    if (reason) {
        state->skips_in_row++;
        return reason;
    }

    state->skips_in_row = 0;
    state->updates++;
    const double share = 1 / fmin(MEMORY_STEPS, (double)state->updates);
    state->usual_loss += share * (loss - state->usual_loss);
    state->usual_norm += share * (grad_norm - state->usual_norm);
    if (state->loss_scale != 0) grow_loss_scale(state);
    return NULL;
}
