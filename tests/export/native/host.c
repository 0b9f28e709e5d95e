/* A host that makes every call of the library, rightly and with null pointers: host FOLDER UPDATES */
#define _GNU_SOURCE
#include <kronos_rt.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define HISTORY 300
#define MINUTE INT64_C(60000000000)
#define EXPECT(condition) \
    if (!(condition)) return fprintf(stderr, "line %d: %s\n", __LINE__, kronos_last_error()), 1
#define REFUSED(call) EXPECT((call) == KRONOS_ERROR_ARGUMENT && strstr(kronos_last_error(), "null pointer"))

static atomic_long allocations;

#ifdef COUNT_ALLOCATIONS
#define COUNTED allocations++;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
void *malloc(size_t size) { COUNTED return __libc_malloc(size); }
void *calloc(size_t count, size_t size) { COUNTED return __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { COUNTED return __libc_realloc(old, size); }
void *aligned_alloc(size_t alignment, size_t size) { COUNTED return __libc_memalign(alignment, size); }
void *mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
    COUNTED return (void *)syscall(SYS_mmap, at, size, protection, flags, file, offset);
}
#endif

static kronos_bar bar_at(int i) {
    double close = 100 + sin(i / 3.0) + (i > HISTORY + 20 ? 30 : 0);
    return (kronos_bar){(28000000 + i) * MINUTE, close - 0.1, close + 0.2, close - 0.2, close, i % 7 ? i : NAN, NAN};
}

int main(int count, char **arguments) {
    EXPECT(count == 3);
    kronos_model *model;
    kronos_stream *stream;
    kronos_health health;
    kronos_options options = kronos_default_options();
    options.symbol = "BTC";
    options.horizon = 2;
    options.samples = 3;
    /* These are on the heap and no larger than they must be, so that a checker sees any access past them. */
    kronos_bar *history = malloc(HISTORY * sizeof *history);
    double *paths = malloc(3 * 2 * 6 * sizeof *paths);
    int64_t *future = malloc(2 * sizeof *future);
    for (int i = 0; i < HISTORY; i++) history[i] = bar_at(i);
    future[0] = bar_at(HISTORY).time, future[1] = future[0] + MINUTE;

    REFUSED(kronos_model_open(NULL, 1, &model));
    REFUSED(kronos_model_open(arguments[1], 1, NULL));
    EXPECT(kronos_model_open("/no/such/folder", 1, &model) != KRONOS_OK && !model);
    EXPECT(kronos_model_open(arguments[1], -1, &model) == KRONOS_ERROR_OPTION);
    if (kronos_model_open(arguments[1], 2, &model)) {
        free(history), free(paths), free(future);
        EXPECT(0);
    }
    REFUSED(kronos_forecast(NULL, &options, history, HISTORY, future, paths));
    REFUSED(kronos_forecast(model, NULL, history, HISTORY, future, paths));
    REFUSED(kronos_forecast(model, &options, NULL, HISTORY, future, paths));
    REFUSED(kronos_forecast(model, &options, history, HISTORY, NULL, paths));
    REFUSED(kronos_forecast(model, &options, history, HISTORY, future, NULL));
    EXPECT(kronos_forecast(model, &options, history, (size_t)-1, future, paths) == KRONOS_ERROR_DATA);
    EXPECT(!kronos_forecast(model, &options, history, HISTORY, future, paths));
    REFUSED(kronos_stream_open(model, &options, NULL, HISTORY, &stream));
    REFUSED(kronos_stream_open(model, &options, history, HISTORY, NULL));
    EXPECT(!kronos_stream_open(model, &options, history, HISTORY, &stream));
    REFUSED(kronos_stream_update(NULL, history, future, paths));
    REFUSED(kronos_stream_update(stream, NULL, future, paths));
    REFUSED(kronos_stream_update(stream, history, NULL, paths));
    REFUSED(kronos_stream_update(stream, history, future, NULL));
    REFUSED(kronos_stream_refresh(NULL));
    REFUSED(kronos_stream_health(stream, NULL));
    kronos_model_close(model); /* The stream keeps it alive. */

    long before = allocations;
    for (int i = HISTORY; i < HISTORY + atoi(arguments[2]); i++) {
        kronos_bar bar = bar_at(i), earlier = bar_at(i - 5);
        future[0] = bar.time + MINUTE, future[1] = future[0] + MINUTE;
        EXPECT(!kronos_stream_update(stream, &bar, future, paths) && isfinite(paths[35]));
        EXPECT(!kronos_stream_health(stream, &health) && health.stats_age < 32);
        if (i % 3 == 0) EXPECT(!kronos_stream_refresh(stream));
        if (i % 25 == 0) EXPECT(!kronos_stream_retract(stream, earlier.time, future, paths));
        if (i % 25 == 0) EXPECT(!kronos_stream_amend(stream, &earlier, future, paths));
    }
    long during = allocations - before;

#ifdef COUNT_ALLOCATIONS
    EXPECT(before > 0);
    int status; /* A child has none of the threads, and must not wait for them. */
    if (!fork()) _exit(kronos_stream_retract(stream, bar_at(HISTORY + 290).time, future, paths));
    EXPECT(wait(&status) > 0 && status == 0);
#endif
    printf("%ld allocations\n", during);
    kronos_stream_close(stream);
    kronos_stream_close(NULL);
    kronos_model_close(NULL);
    free(history), free(paths), free(future);
    return 0;
}
