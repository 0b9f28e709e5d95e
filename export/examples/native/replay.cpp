// Replays a CSV file through a stream, as a trading host would see it, and prints the latency from bar to paths.
//
//     replay FOLDER BARS.csv [THREADS]
//
// The file has a header, and then timestamp,open,high,low,close[,volume[,amount]] with the oldest bar first. Its first
// half, up to 600 bars, is the history.

#include <kronos_rt.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void check(kronos_status status) {
    if (status != KRONOS_OK) throw std::runtime_error(kronos_last_error());
}

// The model reads the wall clock, so any offset after the time is ignored.
int64_t parse_time(const std::string &text) {
    using namespace std::chrono;
    int y, m, d, h = 0, min = 0, s = 0;
    if (std::sscanf(text.c_str(), "%d-%d-%d%*c%d:%d:%d", &y, &m, &d, &h, &min, &s) < 3)
        throw std::runtime_error("'" + text + "' is not a time like 2024-01-31 09:30");
    const auto midnight = sys_days{year{y} / m / d}.time_since_epoch();
    return nanoseconds{midnight + hours{h} + minutes{min} + seconds{s}}.count();
}

std::vector<kronos_bar> read_bars(const std::string &path) {
    std::ifstream file(path);
    std::string line, cell;
    if (!std::getline(file, line)) throw std::runtime_error("can't read " + path);
    if (line.find("timestamp,open,high,low,close") > 3)  // A byte order mark may come first.
        throw std::runtime_error(path + " must begin with timestamp,open,high,low,close");
    std::vector<kronos_bar> bars;
    while (std::getline(file, line)) {
        std::erase(line, '\r');
        std::istringstream cells(line);
        if (!std::getline(cells, cell, ',')) continue;
        kronos_bar bar{parse_time(cell), NAN, NAN, NAN, NAN, NAN, NAN};
        for (double *value : {&bar.open, &bar.high, &bar.low, &bar.close, &bar.volume, &bar.amount})
            if (std::getline(cells, cell, ',') && !cell.empty()) *value = std::stod(cell);
        bars.push_back(bar);
    }
    return bars;
}

void replay(const char *folder, const std::vector<kronos_bar> &bars, int threads) {
    // Everything slow happens here, before the market opens.
    kronos_model *opened_model;
    check(kronos_model_open(folder, threads, &opened_model));
    const std::unique_ptr<kronos_model, void (*)(kronos_model *)> model(opened_model, kronos_model_close);

    kronos_options options = kronos_default_options();
    options.horizon = 1;
    options.samples = 10;
    const size_t history = std::min<size_t>(bars.size() / 2, 600);
    kronos_stream *opened_stream;
    check(kronos_stream_open(model.get(), &options, bars.data(), history, &opened_stream));
    const std::unique_ptr<kronos_stream, void (*)(kronos_stream *)> stream(opened_stream, kronos_stream_close);

    std::vector<double> paths(options.samples * options.horizon * 6), milliseconds;
    int unreliable = 0;
    for (size_t i = history; i + 1 < bars.size(); i++) {
        const int64_t future = bars[i + 1].time;  // A live host takes this from its market's timetable.
        const auto started = std::chrono::steady_clock::now();
        check(kronos_stream_update(stream.get(), &bars[i], &future, paths.data()));
        const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - started;
        milliseconds.push_back(took.count());

        kronos_health health;
        check(kronos_stream_health(stream.get(), &health));
        unreliable += !health.reliable;
        check(kronos_stream_refresh(stream.get()));  // The order is out, and the next bar is not due yet.
    }

    double close = 0;
    for (int path = 0; path < options.samples; path++) close += paths[path * 6 + 3] / options.samples;
    std::printf("%zu updates, %d unreliable; the last expected close is %.10g\n", milliseconds.size(), unreliable, close);
    std::ranges::sort(milliseconds);
    for (const double percent : {50.0, 99.0, 99.9})
        if (milliseconds.size() * (100 - percent) >= 499)  // A percentile needs five samples above it.
            std::printf("p%g %.3f ms\n", percent, milliseconds[size_t(milliseconds.size() * percent / 100)]);
    std::printf("max %.3f ms\n", milliseconds.back());
}

}  // namespace

int main(int count, char **arguments) try {
    if (count < 3 || count > 4) throw std::runtime_error("usage: replay FOLDER BARS.csv [THREADS]");
    replay(arguments[1], read_bars(arguments[2]), count == 4 ? std::stoi(arguments[3]) : 0);
} catch (const std::exception &error) {
    std::fprintf(stderr, "replay: %s\n", error.what());
    return 2;
}
