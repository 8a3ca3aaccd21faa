#define _GNU_SOURCE
#include "parallel.h"

#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { CHUNK = 1 << 17 }; /* elements that a thread takes at a time */

typedef struct {
    const void *row;
    int64_t start, stop;
    double result;
} chunk;

typedef struct {
    ds_visitor *visit;
    const void *context;
    chunk *chunks;
    int64_t count;
    _Atomic int64_t next;
    fenv_t rounding; /* the caller's: whether subnormals are flushed is a setting of each thread */
} queue;

/* The entry point of the OpenMP runtime that torch loaded, if any. Its threads are already pinned and awake;
 * threads of our own, or of a second runtime, would compete with them while they spin. */
static void (*openmp)(void (*)(void *), void *, unsigned, unsigned);

/* A child inherits the runtime's record of its threads but not the threads, and would wait for them for ever. */
static void forget_openmp(void) { openmp = NULL; }

__attribute__((constructor)) static void find_openmp(void)
{
    openmp = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    pthread_atfork(NULL, NULL, forget_openmp);
}

static void drain(void *argument)
{
    queue *q = argument;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&q->rounding);
    for (int64_t i; (i = atomic_fetch_add(&q->next, 1)) < q->count;) {
        chunk *c = &q->chunks[i];
        c->result = q->visit(q->context, c->row, c->start, c->stop);
    }
    fesetenv(&own);
}

static void *drain_thread(void *argument)
{
    drain(argument);
    return NULL;
}

static void drain_on_new_threads(queue *q, int threads)
{
    pthread_t helpers[threads];
    int started = 0; /* The work of a thread that cannot start falls to the others. */
    while (started + 1 < threads && pthread_create(&helpers[started], NULL, drain_thread, q) == 0) started++;
    drain(q);
    while (started > 0) pthread_join(helpers[--started], NULL);
}

int ds_visit(ds_visitor *visit, const void *context, const void *rows, size_t row_size, int64_t count, int threads,
             double *total)
{
    const char *end = (const char *)rows + count * row_size;
    int64_t elements = 0;
    for (const char *row = rows; row < end; row += row_size) elements += *(const int64_t *)row;

    queue q = {.visit = visit, .context = context, .chunks = malloc((elements / CHUNK + count + 1) * sizeof(chunk))};
    if (!q.chunks) return ENOMEM;
    for (const char *row = rows; row < end; row += row_size)
        for (int64_t start = 0, size = *(const int64_t *)row; start < size; start += CHUNK)
            q.chunks[q.count++] = (chunk){row, start, start + CHUNK < size ? start + CHUNK : size, 0};

    fegetenv(&q.rounding);
    if (threads < 2 || elements <= CHUNK)
        drain(&q);
    else if (openmp)
        openmp(drain, &q, threads, 0); /* Always the full team: a smaller one makes the runtime end the rest. */
    else
        drain_on_new_threads(&q, threads <= elements / CHUNK ? threads : elements / CHUNK + 1);

    *total = 0;
    for (int64_t i = 0; i < q.count; i++) *total += q.chunks[i].result;
    free(q.chunks);
    return 0;
}
