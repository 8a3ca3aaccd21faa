/* Spreads the elements of many tensors over threads. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Handles elements [start, stop) of the tensor that `row` describes. */
typedef double ds_visitor(const void *context, const void *row, int64_t start, int64_t stop);

/* Visits every element once. Each of the `count` rows begins with its number of elements, as an int64_t.
 * `total` receives the sum of what the visits return, added in an order that the thread count does not change.
 * Returns 0, or ENOMEM with nothing visited. */
int ds_visit(ds_visitor *visit, const void *context, const void *rows, size_t row_size, int64_t count, int threads,
             double *total);
