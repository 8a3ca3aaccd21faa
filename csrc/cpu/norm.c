/* The sum of squares of many tensors, in double precision, where no square of a float can overflow. */
#include "convert.h"
#include "parallel.h"

enum { LANES = 32 }; /* independent sums, so that additions need not wait for each other */

static double visit(const void *context, const void *row, int64_t at, int64_t stop)
{
    (void)context;
    const ds_tensor t = *(const ds_tensor *)row;
    float scratch[LANES];
    double lanes[LANES] = {0}, total = 0;
    for (; at + LANES <= stop; at += LANES) {
        prefetch(t, at, LANES);
        const float *values = as_floats(scratch, t, at, LANES);
        for (int i = 0; i < LANES; i++) lanes[i] += (double)values[i] * values[i];
    }
    const float *tail = as_floats(scratch, t, at, stop - at);
    for (int i = 0; i < stop - at; i++) total += (double)tail[i] * tail[i];
    for (int i = 0; i < LANES; i++) total += lanes[i];
    return total;
}

int ds_sum_of_squares(const ds_tensor *rows, int64_t count, int threads, double *total)
{
    return ds_visit(visit, NULL, rows, sizeof *rows, count, threads, total);
}
