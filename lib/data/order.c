#include "data/order.h"

#include "base/random.h"

int64_t order_rows_per_pass(const RowOrder *order) { return (order->tokens - 1) / order->length; }

Window order_window(const RowOrder *order, int64_t step, int64_t row) {
    int64_t rows = order_rows_per_pass(order), taken = step * order->rows_per_step + row, index = taken % rows;
    if (order->shuffle) {
        uint64_t pass_key = random_bits(random_bits(order->seed, RANDOM_ROW_ORDER), (uint64_t)(taken / rows));
        index = random_permute(pass_key, index, rows);
    }
    return (Window){.first = index * order->length, .count = order->length};
}
