#include "data/order.h"

#include "base/arith.h"
#include "base/random.h"

#include <math.h>

int64_t order_rows_per_epoch(const RowOrder *order, int source) {
    const Portion *portion = &order->mix.portions[source];
    if (order->mix.row_length || portion->chats) return portion->rows;
    if (order->documents) return order->documents[source].count;
    return max64(0, (portion->tokens.count - 1) / order->length); /* The last row needs one more token as a target. */
}

RowKind order_kind(const RowOrder *order, int64_t place) {
    return mix_has_both(&order->mix) && place % 2 == 1 ? ROW_LM : order->mix.portions[0].kind;
}

bool order_sets_epoch(const RowOrder *order, int source) {
    return order->mix.portions[source].kind == order->mix.portions[0].kind;
}

static SourcePlace place_at_origin(const RowOrder *order, int source) {
    if (order->origin && source < order->origin->count) return order->origin->sources[source];
    return (SourcePlace){.shuffle_key = source};
}

static int64_t rows_since_origin(const RowOrder *order, int64_t step) {
    const int64_t first_step = order->origin ? order->origin->step : 0;
    return max64(0, step - first_step) * order->rows_per_step;
}

double order_rows_expected(const RowOrder *order, int source, int64_t step) {
    const double since = (double)rows_since_origin(order, step) * order->mix.portions[source].share;
    return (double)place_at_origin(order, source).taken + since;
}

/* It divides the rows among the sources as choose_source does. */
SourcePlace order_place_of(const RowOrder *order, int source, int64_t step) {
    const Mix *mix = &order->mix;
    int64_t rows_left = rows_since_origin(order, step) / (mix_has_both(mix) ? 2 : 1);
    double shares_left = mix_has_both(mix) ? 0.5 : 1;
    int64_t own = 0;
    for (int i = 0; i <= source; i++) {
        if (mix->portions[i].kind != mix->portions[source].kind) continue;
        const bool is_last = i + 1 == mix->count || mix->portions[i + 1].kind != mix->portions[i].kind;
        own = is_last ? rows_left : llround((double)rows_left * fmin(1, mix->portions[i].share / shares_left));
        rows_left -= own;
        shares_left -= mix->portions[i].share;
    }
    SourcePlace place = place_at_origin(order, source);
    place.taken += own;
    return place;
}

/* A source whose turn it is, and how many rows it has given since the origin. */
typedef struct {
    int source;
    int64_t taken;
} Turn;

/* Chooses the source of a row that follows `taken` others of its kind. Of any first n rows, the first source gives its
   share, rounded, and the later sources divide the rest among them in the same way. */
static Turn choose_source(const Mix *mix, RowKind kind, int64_t taken) {
    int source = 0;
    while (mix->portions[source].kind != kind) source++;
    double shares_left = mix_has_both(mix) ? 0.5 : 1;
    while (source + 1 < mix->count && mix->portions[source + 1].kind == kind) {
        const double share = fmin(1, mix->portions[source].share / shares_left);
        const int64_t own_before = llround((double)taken * share);
        const int64_t own_after = llround((double)(taken + 1) * share);
        if (own_after > own_before) return (Turn){.source = source, .taken = own_before};
        taken -= own_before;
        shares_left -= mix->portions[source].share;
        source++;
    }
    return (Turn){.source = source, .taken = taken};
}

/* Which of its rows the source gives on this turn. */
static int64_t index_of(const RowOrder *order, Turn turn) {
    const int64_t rows = max64(1, order_rows_per_epoch(order, turn.source)); /* train refuses a source without rows. */
    const SourcePlace start = place_at_origin(order, turn.source);
    const int64_t epoch = (start.taken + turn.taken) / rows;
    const int64_t within_epoch = (start.taken + turn.taken) % rows;
    if (!order->shuffle) return within_epoch;
    const uint64_t source_key = random_bits(order->seed, RANDOM_ROW_ORDER) + (uint64_t)start.shuffle_key;
    return random_permute(random_bits(source_key, (uint64_t)epoch), within_epoch, rows);
}

/* Cuts the window of a whole document down to a row. */
static Window fit_to_row(const RowOrder *order, Window document, int64_t global_row) {
    const int64_t spare = document.count - order->length;
    if (spare <= 0) return document;
    Window window = {.first = document.first, .count = order->length};
    if (order->shuffle) {
        const uint64_t bits = random_bits(random_bits(order->seed, RANDOM_WINDOWS), (uint64_t)global_row);
        window.first += (int64_t)(bits % (uint64_t)(spare + 1));
    }
    return window;
}

bool order_find_row(const RowOrder *order, int64_t step, int64_t place, Row *row, Error *err) {
    const int64_t global_row = step * order->rows_per_step + place;
    const int64_t row_of_mix = rows_since_origin(order, step) + place;
    const int64_t taken_of_kind = mix_has_both(&order->mix) ? row_of_mix / 2 : row_of_mix;
    const Turn turn = choose_source(&order->mix, order_kind(order, place), taken_of_kind);
    const int64_t index = index_of(order, turn);
    const Portion *portion = &order->mix.portions[turn.source];
    row->source = turn.source;

    if (order->mix.row_length || portion->chats) return portion->find_row(portion, index, &row->window, err);
    if (order->fills_rows) return documents_find_row(&order->documents[turn.source], index, &row->window, err);
    if (order->documents) {
        Window document;
        if (!documents_find(&order->documents[turn.source], index, &document, err)) return false;
        if (order->omits_end_of_text) document.count--;
        row->window = fit_to_row(order, document, global_row);
        return true;
    }
    row->window = (Window){.first = index * order->length, .count = order->length};
    return true;
}
