/* How kernels see a tensor. A call takes a table of these, with a row for each parameter. */
#pragma once

#include <stdint.h>

/* The kinds of deepspeed/ops/native.py: one bit each, so that a set of them is a mask. */
enum { DS_UNUSABLE = 0, DS_FP32 = 1, DS_BF16 = 2, DS_FP16 = 4, DS_ABSENT = 8, DS_BYTES = 16 };

/* Marks a column that has a byte for each DS_BLOCK elements of the column before it, if that one holds bytes. */
enum { DS_SCALES = 32, DS_BLOCK = 8 };

typedef struct {
    int64_t size;
    void *data; /* contiguous */
    int64_t kind;
} ds_tensor;
