/* Fills and checks the table of tensors for a kernel.
 *
 * Asking Python for each tensor's address, size, dtype, device and layout costs more than updating a small tensor.
 * DLPack's exchange interface answers all five at once, and needs no header or library of torch's or Python's.
 */
#include <stddef.h>

#include "../includes/tensor.h"

_Static_assert(sizeof(ds_tensor) == 24, "pointers must have 64 bits");

/* The binary layout of DLPack 1.x, as far as it is used here. */
enum { DL_CPU = 1, DL_CUDA = 2, DL_PINNED = 3, DL_UNSIGNED = 1, DL_FLOAT = 2, DL_BFLOAT = 4 };

typedef struct {
    char *base;
    int32_t device, device_index, dimensions;
    uint8_t format, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t offset;
} dl_view;

typedef struct {
    uint32_t major, minor;
    void *unused[4];
    int (*view)(void *object, dl_view *out);
} dl_exchange;

typedef struct {
    const dl_exchange *exchange;
    void *(*list_item)(void *list, ptrdiff_t index);
    void (*clear_error)(void);
    void *none;
} interpreter;

int ds_can_describe(const dl_exchange *exchange) { return exchange->major == 1 && exchange->view; }

static int kind_of(const dl_view *v, int gpu)
{
    int here = gpu < 0 ? v->device == DL_CPU || v->device == DL_PINNED : v->device == DL_CUDA && v->device_index == gpu;
    if (!here || v->lanes != 1) return DS_UNUSABLE;
    if (v->format == DL_UNSIGNED) return v->bits == 8 ? DS_BYTES : DS_UNUSABLE;
    if (v->format == DL_FLOAT) return v->bits == 32 ? DS_FP32 : v->bits == 16 ? DS_FP16 : DS_UNUSABLE;
    return v->format == DL_BFLOAT && v->bits == 16 ? DS_BF16 : DS_UNUSABLE;
}

static ds_tensor describe(const interpreter *python, void *object, int gpu)
{
    const ds_tensor unusable = {0, NULL, DS_UNUSABLE};
    if (object == python->none) return (ds_tensor){0, NULL, DS_ABSENT};
    dl_view v;
    if (python->exchange->view(object, &v)) {
        python->clear_error();
        return unusable;
    }
    int64_t size = 1;
    for (int i = v.dimensions - 1; i >= 0; size *= v.shape[i--])
        if (v.strides && v.shape[i] != 1 && v.strides[i] != size) return unusable;
    /* A subclass that wraps other tensors has no address, and neither has a released storage. A view that starts
     * part of the way into a released storage cannot be told from a live one. */
    if (size && !v.base) return unusable;
    return (ds_tensor){size, size ? v.base + v.offset : NULL, kind_of(&v, gpu)};
}

/* Takes the tensors on CUDA device `gpu`, or with -1 those on the CPU. The caller holds the interpreter's lock. */
void ds_describe(const interpreter *python, void *list, int64_t count, int gpu, ds_tensor *table)
{
    for (int64_t i = 0; i < count; i++) table[i] = describe(python, python->list_item(list, i), gpu);
}

static int fits_column(const ds_tensor *row, int64_t j, int64_t kinds)
{
    if (kinds != DS_SCALES) return (row[j].kind & kinds) && (row[j].kind == DS_ABSENT || row[j].size == row->size);
    if (row[j - 1].kind != DS_BYTES) return 1;
    return row[j].kind == DS_BYTES && row[j].size == (row->size + DS_BLOCK - 1) / DS_BLOCK;
}

/* Empties each row whose tensors differ in size or are not of their column's kinds. Lists and counts those rows. */
int64_t ds_screen(ds_tensor *table, int64_t rows, const int64_t *columns, int64_t width, int64_t *rejected)
{
    int64_t count = 0;
    for (int64_t i = 0; i < rows; i++) {
        ds_tensor *row = table + i * width;
        int fits = 1;
        for (int64_t j = 0; j < width; j++) fits &= fits_column(row, j, columns[j]);
        if (!fits) {
            row->size = 0;
            rejected[count++] = i;
        }
    }
    return count;
}
