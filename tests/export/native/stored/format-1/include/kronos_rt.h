/* kronos-rt: forecasts of candlestick bars by a Kronos model, on the CPU, with no Python.
 *
 * The paths equal those of the Python runtime's forecast(clean=False) and stream(clean=False), to the bit, on a CPU
 * with the same vector width. Two things stay with the host:
 *
 * - Cleaning. The library takes the bars as they are, so drop bad ticks and the filler of halts, and adjust for splits.
 * - Future timestamps. The host knows its market's hours and holidays, and passes the times to forecast.
 *
 * The library installs no signal handler, prints nothing and never exits the process. A call that fails leaves its
 * model or stream as it was. A model may be used from many threads at once, and a stream from one thread at a time.
 */
#ifndef KRONOS_RT_H
#define KRONOS_RT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KRONOS_API __attribute__((visibility("default")))

/** The result of a call. Every status but KRONOS_OK sets kronos_last_error. */
typedef enum {
    KRONOS_OK = 0,
    KRONOS_ERROR_ARGUMENT = 1, /**< A pointer is null. */
    KRONOS_ERROR_OPTION = 2,   /**< An option is out of range, or past a limit of the export. */
    KRONOS_ERROR_DATA = 3,     /**< The bars or the future's times can't be used. */
    KRONOS_ERROR_MODEL = 4,    /**< The folder is missing, damaged, or from another release. */
    KRONOS_ERROR_CPU = 5,      /**< This CPU lacks instructions that the library was built with. */
    KRONOS_ERROR_RESOURCE = 6, /**< There is not enough memory, or a thread can't be started. */
    KRONOS_ERROR_COMPUTE = 7   /**< The model gave numbers that are not finite. */
} kronos_status;

/** One bar. Times must increase, so a market that trades while its clocks go back needs a clock that doesn't. */
typedef struct {
    int64_t time; /**< Nanoseconds since 1970 on the market's wall clock. */
    double open, high, low, close;
    double volume, amount; /**< NaN: no volume, or no amount. */
} kronos_bar;

/** The options of a forecast or a stream. Start from kronos_default_options. */
typedef struct {
    const char *symbol; /**< UTF-8, or NULL for none. With the seed and the last bar's time, it keys the random numbers. */
    int lookback;       /**< Bars of history, from 16 to the context less the horizon. 0 chooses it from the bars. */
    int horizon;        /**< Bars to forecast; 24. */
    int samples;        /**< Paths; 32. */
    double temperature; /**< 1; 0 is greedy. */
    double top_p;       /**< 1. */
    int top_k;          /**< 0, which keeps every token. Any other value overrides top_p. */
    int64_t seed;       /**< 0. */
    int independent;    /**< 0 for stratified paths, or 1 for plain independent ones. */
} kronos_options;

/** How far a forecast can be trusted. */
typedef struct {
    int reliable;  /**< 0 if the model can't see the recent prices properly. Don't trade on such a forecast. */
    int clipped;   /**< 1 if the last close is beyond what the model can see. */
    int bars;      /**< The bars of history that the model read. */
    int stats_age; /**< In a stream, the bars that have come since its statistics were taken. */
} kronos_health;

/** Weights, and the threads that compute with them. */
typedef struct kronos_model kronos_model;
/** One symbol's recent bars and KV caches. */
typedef struct kronos_stream kronos_stream;

/** Returns the default options. */
KRONOS_API kronos_options kronos_default_options(void);

/** Returns the message of this thread's last failed call, or "". It stays valid until the thread's next failure. */
KRONOS_API const char *kronos_last_error(void);

/** Reads the folder that `kronos-rt export --format native` wrote, and checks it for damage.
 *
 * `threads` counts the calling thread. With 1 the library starts no thread, and computes on its caller's alone. With 0
 * it takes one for each core that this thread may run on, up to 16. Its threads inherit this thread's cores.
 * One call at a time uses them. A concurrent call runs on its own thread instead of waiting, with the same result.
 */
KRONOS_API kronos_status kronos_model_open(const char *folder, int threads, kronos_model **model);

/** Frees a model once its last stream is closed too. NULL is allowed. */
KRONOS_API void kronos_model_close(kronos_model *model);

/** Samples the bars that follow `count` bars, oldest first.
 *
 * `future` holds the horizon's times. `paths` receives [samples][horizon][6] numbers: open, high, low, close, volume
 * and amount. The caller owns both.
 */
KRONOS_API kronos_status kronos_forecast(kronos_model *model, const kronos_options *options, const kronos_bar *bars,
                                         size_t count, const int64_t *future, double *paths);

/** Does as kronos_forecast, and also says in `health` how far the forecast can be trusted. */
KRONOS_API kronos_status kronos_forecast_with_health(kronos_model *model, const kronos_options *options,
                                                     const kronos_bar *bars, size_t count, const int64_t *future,
                                                     double *paths, kronos_health *health);

/** Opens a stream on `count` bars of history. It copies what it needs of them and of the options.
 *
 * A stream's forecast is a function of the model, the options and its bars. It does not depend on the calls that
 * brought them, or on the bar at which the stream was opened, given the lookback or 207 bars, and 16 more. So after a
 * restart, open it again on the latest bars. No later call on the stream allocates memory or takes a lock.
 */
KRONOS_API kronos_status kronos_stream_open(kronos_model *model, const kronos_options *options,
                                            const kronos_bar *history, size_t count, kronos_stream **stream);

/** Adds a bar, or replaces the last one if it has the same time, and forecasts as kronos_forecast does. */
KRONOS_API kronos_status kronos_stream_update(kronos_stream *stream, const kronos_bar *bar, const int64_t *future,
                                              double *paths);

/** Puts an earlier bar right, or inserts one that was missed, and forecasts from the last bar again. */
KRONOS_API kronos_status kronos_stream_amend(kronos_stream *stream, const kronos_bar *bar, const int64_t *future,
                                             double *paths);

/** Takes back the bar at `time`, and forecasts from the last bar that is left. */
KRONOS_API kronos_status kronos_stream_retract(kronos_stream *stream, int64_t time, const int64_t *future,
                                               double *paths);

/** Does now the work that later updates would share. Call it between bars. No forecast changes by it. */
KRONOS_API kronos_status kronos_stream_refresh(kronos_stream *stream);

/** Says in `health` how far the stream's last forecast can be trusted. */
KRONOS_API kronos_status kronos_stream_health(const kronos_stream *stream, kronos_health *health);

/** Frees a stream. NULL is allowed. */
KRONOS_API void kronos_stream_close(kronos_stream *stream);

#ifdef __cplusplus
}
#endif

#endif
