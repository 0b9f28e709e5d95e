/* The library's shell: files, memory, threads and errors. All else is compiled from Python, behind two functions.
 * generated.h declares them, their requests and messages, and the instructions that they need. */
#define _GNU_SOURCE
#include "kronos_rt.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "generated.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define MOST_MANIFEST_BYTES 16384
#define MOST_BARS ((size_t)1 << 40)
#define COPY_AGAIN "Copy the folder again, or export it again."

/* Errors */

static _Thread_local char last_error[640];

__attribute__((format(printf, 2, 3))) static kronos_status fail(kronos_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return status;
}

#define REQUIRE(pointer) \
    if (!(pointer)) return fail(KRONOS_ERROR_ARGUMENT, "%s is a null pointer", #pointer)

const char *kronos_last_error(void) { return last_error; }

static kronos_status perform(request *call) {
    int64_t problem = 0;
    void *exception = NULL;
    if (kronos_compiled_request(&problem, &exception, (int64_t)call, BUILD))
        return fail(KRONOS_ERROR_COMPUTE, "the compiled code failed, which is a fault of kronos-rt");
    return problem ? fail(PROBLEMS[problem].status, PROBLEMS[problem].format, call->reply[0], call->reply[1]) : KRONOS_OK;
}

/* Memory */

typedef struct {
    void *mapping;
    size_t size;
    uint8_t *start;
} region;

/* Maps zeroed memory. Only the pages that are touched take any, unless they are huge ones. */
static kronos_status map_region(region *memory, size_t bytes, int huge_pages) {
    size_t size = bytes + HUGE_PAGE;
    void *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return fail(KRONOS_ERROR_RESOURCE, "out of memory for %zu bytes", bytes);
    madvise(mapping, size, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    *memory = (region){mapping, size, (uint8_t *)mapping + -(uintptr_t)mapping % HUGE_PAGE};
    return KRONOS_OK;
}

static void unmap_region(region *memory) {
    if (memory->mapping) munmap(memory->mapping, memory->size);
}

/* Models and their threads */

typedef struct {
    kronos_model *model;
    int number;
    pthread_t thread;
    sem_t wake_up;
    atomic_int is_woken;
} worker;

struct kronos_model {
    _Alignas(128) int64_t control[CONTROL_WORDS];
    region file;
    size_t dense_bytes, sparse_bytes;
    int threads, started;
    pid_t process; /* Threads don't follow a fork, so a child computes alone. */
    worker workers[MAX_THREADS];
    atomic_int is_busy, references;
    _Atomic(kronos_stream *) idle; /* The memory of the last stateless forecast, for the next one. */
};

/* A stateless forecast works in one of these too. */
struct kronos_stream {
    kronos_model *model;
    region dense, sparse;
    kronos_options options;
    char *symbol;
    kronos_health health;
};

static void take_part(int64_t *control, int worker, int workers, int64_t job) {
    int64_t result;
    void *exception;
    kronos_compiled_kernels(&result, &exception, control, worker, workers, job);
}

/* Runs a job on the threads of `pool`, or on this thread alone if that is null. */
static void run_job(kronos_model *pool, int64_t job) {
    int64_t own_control[CONTROL_WORDS] = {0};
    take_part(pool ? pool->control : own_control, 0, pool ? pool->threads : 1, job);
}

static void *serve(void *argument) {
    worker *self = argument;
    kronos_model *model = self->model;
    while (!__atomic_load_n(&model->control[STOP], __ATOMIC_SEQ_CST)) {
        if (sem_wait(&self->wake_up)) continue;
        atomic_store(&self->is_woken, 0);
        take_part(model->control, self->number, model->threads, 0);
    }
    return NULL;
}

static void wake_workers(kronos_model *model) {
    for (int i = 0; i < model->started; i++)
        if (!atomic_exchange(&model->workers[i].is_woken, 1)) sem_post(&model->workers[i].wake_up);
}

static kronos_status start_workers(kronos_model *model) {
    /* Workers inherit a mask of all signals, so that the host's handlers never run on them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (!error && model->started < model->threads - 1) {
        worker *next = &model->workers[model->started];
        next->model = model;
        next->number = model->started + 1;
        sem_init(&next->wake_up, 0, 0);
        error = pthread_create(&next->thread, NULL, serve, next);
        if (!error) model->started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? fail(KRONOS_ERROR_RESOURCE, "can't start a thread: %s", strerror(error)) : KRONOS_OK;
}

static void free_stream(kronos_stream *stream) {
    if (!stream) return;
    unmap_region(&stream->dense);
    unmap_region(&stream->sparse);
    free(stream->symbol);
    free(stream);
}

void kronos_model_close(kronos_model *model) {
    if (!model || atomic_fetch_sub(&model->references, 1) > 1) return;
    if (model->process == getpid()) {
        __atomic_store_n(&model->control[STOP], 1, __ATOMIC_SEQ_CST);
        for (int i = 0; i < model->started; i++) {
            sem_post(&model->workers[i].wake_up);
            pthread_join(model->workers[i].thread, NULL);
            sem_destroy(&model->workers[i].wake_up);
        }
    }
    free_stream(atomic_load(&model->idle));
    unmap_region(&model->file);
    free(model);
}

/* The folder */

/* Reads a whole file of at most `most_bytes` into new memory, where a zero byte follows it. */
static kronos_status read_file(const char *folder, const char *name, size_t most_bytes, region *memory, size_t *bytes) {
    char path[PATH_MAX];
    struct stat status;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return fail(KRONOS_ERROR_MODEL, "the folder's path is too long");
    if (stat(path, &status)) return fail(KRONOS_ERROR_MODEL, "can't read %.400s: %s", path, strerror(errno));
    if (!S_ISREG(status.st_mode) || (uint64_t)status.st_size > most_bytes)
        return fail(KRONOS_ERROR_MODEL, "%.400s is damaged: it is too large, or is no file. " COPY_AGAIN, path);
    kronos_status mapped = map_region(memory, (size_t)status.st_size + 1, status.st_size > MOST_MANIFEST_BYTES);
    if (mapped) return mapped;
    FILE *file = fopen(path, "rbe");
    if (!file) return fail(KRONOS_ERROR_MODEL, "can't read %.400s: %s", path, strerror(errno));
    *bytes = fread(memory->start, 1, (size_t)status.st_size, file);
    fclose(file);
    return KRONOS_OK;
}

/* Finds the number after a key that the manifest has only once. It may be in quotes. Returns whether it was found. */
static int find_number(const region *manifest, const char *key, int base, uint64_t *number) {
    const char *text = strstr((const char *)manifest->start, key);
    if (!text) return 0;
    text += strlen(key);
    text += strspn(text, " \t\r\n:\"");
    char *end;
    *number = strtoull(text, &end, base);
    return end != text && *end && strchr(" \t\r\n,\"}", *end);
}

static kronos_status read_model(kronos_model *model, const char *folder) {
    region manifest = {0};
    size_t bytes = 0;
    uint64_t version = 0, expected_bytes = 0, expected_checksum = 0;
    kronos_status status = read_file(folder, MANIFEST_FILE, MOST_MANIFEST_BYTES, &manifest, &bytes);
    int has_version = !status && find_number(&manifest, "\"version\"", 10, &version) && version > 0;
    int is_whole = has_version && find_number(&manifest, "\"model_bytes\"", 10, &expected_bytes) &&
                   find_number(&manifest, "\"model_checksum\"", 16, &expected_checksum);
    unmap_region(&manifest);
    if (status) return status;
    if (has_version && version > FORMAT_VERSION)
        return fail(KRONOS_ERROR_MODEL, "%.400s has format version %" PRIu64 ", and this library reads %d: use the "
                    "library in that folder", folder, version, FORMAT_VERSION);
    if (!is_whole || expected_bytes < HEADER_BYTES || expected_bytes % 16)
        return fail(KRONOS_ERROR_MODEL, "%.400s/" MANIFEST_FILE " is damaged. " COPY_AGAIN, folder);

    if ((status = read_file(folder, MODEL_FILE, expected_bytes, &model->file, &bytes))) return status;
    if (bytes != expected_bytes)
        return fail(KRONOS_ERROR_MODEL, "%.400s/" MODEL_FILE " is truncated: it has %zu of %" PRIu64 " bytes. " COPY_AGAIN,
                    folder, bytes, expected_bytes);
    int64_t reply[REPLY_WORDS] = {0};
    request call = {.operation = CHECKSUM, .model = (int64_t *)model->file.start, .most_workers = model->threads,
                    .bar_count = (int64_t)(bytes / 8), .reply = reply};
    if ((status = perform(&call))) return status;
    if ((uint64_t)reply[0] != expected_checksum)
        return fail(KRONOS_ERROR_MODEL, "%.400s/" MODEL_FILE " is damaged: its checksum does not match. " COPY_AGAIN, folder);
    call.operation = DESCRIBE;
    status = perform(&call);
    model->dense_bytes = (size_t)reply[0];
    model->sparse_bytes = (size_t)reply[1];
    return status;
}

static int default_threads(void) {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    return count < DEFAULT_THREADS ? count : DEFAULT_THREADS;
}

kronos_status kronos_model_open(const char *folder, int threads, kronos_model **model) {
    REQUIRE(model);
    *model = NULL;
    REQUIRE(folder);
    if (threads < 0 || threads > MAX_THREADS)
        return fail(KRONOS_ERROR_OPTION, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
    const char *missing = missing_instructions();
    if (missing)
        return fail(KRONOS_ERROR_CPU, "this library was built for the CPU " CPU_NAME ", and this one lacks %s: export "
                    "the model again on this machine, or name an older CPU with --cpu", missing);
    kronos_model *opened = aligned_alloc(_Alignof(kronos_model), sizeof *opened);
    if (!opened) return fail(KRONOS_ERROR_RESOURCE, "out of memory");
    memset(opened, 0, sizeof *opened);
    opened->threads = threads ? threads : default_threads();
    opened->process = getpid();
    atomic_store(&opened->references, 1);
    kronos_status status = read_model(opened, folder);
    if (!status) status = start_workers(opened);
    if (status)
        kronos_model_close(opened);
    else
        *model = opened;
    return status;
}

/* Forecasts and streams */

kronos_options kronos_default_options(void) {
    return (kronos_options){.horizon = DEFAULT_HORIZON, .samples = DEFAULT_SAMPLES, .temperature = 1, .top_p = 1};
}

static kronos_status new_stream(kronos_model *model, kronos_stream **stream) {
    kronos_stream *created = calloc(1, sizeof *created);
    if (!created) return fail(KRONOS_ERROR_RESOURCE, "out of memory");
    created->model = model;
    kronos_status status = map_region(&created->dense, model->dense_bytes, 1);
    if (!status) status = map_region(&created->sparse, model->sparse_bytes, 0);
    if (status)
        free_stream(created);
    else
        *stream = created;
    return status;
}

/* Runs an operation in a stream's memory, on the model's threads if no other call has them. */
static kronos_status run(kronos_stream *stream, int64_t operation, const kronos_bar *bars, int64_t count,
                         const int64_t *future, double *paths) {
    kronos_model *model = stream->model;
    const kronos_options *options = &stream->options;
    int64_t reply[REPLY_WORDS] = {0};
    double temperature_and_top_p[] = {options->temperature, options->top_p};
    int has_pool = model->started && model->process == getpid() && !atomic_exchange(&model->is_busy, 1);
    request call = {
        .operation = operation,
        .model = (int64_t *)model->file.start,
        .run_job = (int64_t)run_job,
        .pool = has_pool ? (int64_t)model : 0,
        .most_workers = model->threads,
        .dense = stream->dense.start,
        .sparse = stream->sparse.start,
        .symbol = (uint8_t *)options->symbol,
        .symbol_bytes = options->symbol ? (int64_t)strlen(options->symbol) : 0,
        .lookback = options->lookback,
        .horizon = options->horizon,
        .samples = options->samples,
        .top_k = options->top_k,
        .seed = options->seed,
        .independent = options->independent,
        .temperature_and_top_p = temperature_and_top_p,
        .bars = (int64_t *)bars,
        .bar_count = count,
        .future = (int64_t *)future,
        .paths = paths,
        .reply = reply,
    };
    if (has_pool) wake_workers(model);
    kronos_status status = perform(&call);
    if (has_pool) atomic_store(&model->is_busy, 0);
    if (!status && operation != REFRESH)
        stream->health = (kronos_health){reply[0] < HIDDEN, reply[0] == CLIPPED, (int)reply[1], (int)reply[2]};
    return status;
}

kronos_status kronos_forecast_with_health(kronos_model *model, const kronos_options *options, const kronos_bar *bars,
                                          size_t count, const int64_t *future, double *paths, kronos_health *health) {
    REQUIRE(model);
    REQUIRE(options);
    REQUIRE(bars);
    REQUIRE(future);
    REQUIRE(paths);
    REQUIRE(health);
    if (count > MOST_BARS) return fail(KRONOS_ERROR_DATA, "%zu is not a possible count of bars", count);
    kronos_stream *memory = atomic_exchange(&model->idle, NULL);
    kronos_status status = memory ? KRONOS_OK : new_stream(model, &memory);
    if (status) return status;
    memory->options = *options;
    status = run(memory, FORECAST, bars, (int64_t)count, future, paths);
    if (!status) *health = memory->health;
    free_stream(atomic_exchange(&model->idle, memory));
    return status;
}

kronos_status kronos_forecast(kronos_model *model, const kronos_options *options, const kronos_bar *bars, size_t count,
                              const int64_t *future, double *paths) {
    kronos_health health;
    return kronos_forecast_with_health(model, options, bars, count, future, paths, &health);
}

kronos_status kronos_stream_open(kronos_model *model, const kronos_options *options, const kronos_bar *history,
                                 size_t count, kronos_stream **stream) {
    REQUIRE(stream);
    *stream = NULL;
    REQUIRE(model);
    REQUIRE(options);
    REQUIRE(history);
    if (count > MOST_BARS) return fail(KRONOS_ERROR_DATA, "%zu is not a possible count of bars", count);
    kronos_stream *opened = NULL;
    kronos_status status = new_stream(model, &opened);
    if (status) return status;
    opened->options = *options;
    if (options->symbol && !(opened->options.symbol = opened->symbol = strdup(options->symbol)))
        status = fail(KRONOS_ERROR_RESOURCE, "out of memory");
    if (!status) status = run(opened, OPEN, history, (int64_t)count, NULL, NULL);
    if (status) {
        free_stream(opened);
        return status;
    }
    atomic_fetch_add(&model->references, 1);
    *stream = opened;
    return KRONOS_OK;
}

static kronos_status change_bar(kronos_stream *stream, int64_t operation, const kronos_bar *bar, int64_t time,
                                const int64_t *future, double *paths) {
    REQUIRE(stream);
    REQUIRE(future);
    REQUIRE(paths);
    return run(stream, operation, bar, time, future, paths);
}

kronos_status kronos_stream_update(kronos_stream *stream, const kronos_bar *bar, const int64_t *future, double *paths) {
    REQUIRE(bar);
    return change_bar(stream, UPDATE, bar, 0, future, paths);
}

kronos_status kronos_stream_amend(kronos_stream *stream, const kronos_bar *bar, const int64_t *future, double *paths) {
    REQUIRE(bar);
    return change_bar(stream, AMEND, bar, 0, future, paths);
}

kronos_status kronos_stream_retract(kronos_stream *stream, int64_t time, const int64_t *future, double *paths) {
    return change_bar(stream, RETRACT, NULL, time, future, paths);
}

kronos_status kronos_stream_refresh(kronos_stream *stream) {
    REQUIRE(stream);
    return run(stream, REFRESH, NULL, 0, NULL, NULL);
}

kronos_status kronos_stream_health(const kronos_stream *stream, kronos_health *health) {
    REQUIRE(stream);
    REQUIRE(health);
    *health = stream->health;
    return KRONOS_OK;
}

void kronos_stream_close(kronos_stream *stream) {
    if (!stream) return;
    kronos_model *model = stream->model;
    free_stream(stream);
    kronos_model_close(model);
}
