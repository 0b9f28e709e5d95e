// A host for an exported bundle: reads bars from a CSV file, and prints the mean of the sampled paths.
//
//   forecast BUNDLE BARS.csv [HORIZON=24] [PATHS=32] [TEMPERATURE=1] [UNIFORMS]
//
// The file holds clean bars of one symbol, oldest first, as timestamp,open,high,low,close[,volume[,amount]], with
// times such as 2024-01-31 or 2024-01-31 09:30:00 on the market's clock. UNIFORMS is a file of raw float32
// [PATHS, HORIZON, 2] to use in place of this program's own random numbers.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <regex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

using namespace std::chrono;
using std::string, std::vector;

struct Bar {
  sys_seconds time;
  std::array<double, 6> values;
};

void require(bool holds, const string& message) {
  if (!holds) throw std::runtime_error(message);
}

template <class T>
T number(const string& text) {
  T value{};
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && end == text.data() + text.size(), "can't read the number '" + text + "'");
  return value;
}

sys_seconds parse_time(const string& text) {
  static const std::regex form(R"((\d{4})-(\d\d)-(\d\d)(?:[ T]([01]\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?)?)");
  std::smatch found;
  require(std::regex_match(text, found, form), "'" + text + "' is not a time such as 2024-01-31 09:30:00");
  auto part = [&](int i) { return found[i].matched ? number<int>(found[i]) : 0; };
  year_month_day date = year(part(1)) / part(2) / part(3);
  require(date.ok(), "there is no day " + text);
  return sys_days(date) + hours(part(4)) + minutes(part(5)) + seconds(part(6));
}

vector<Bar> read_bars(const string& path) {
  static const std::regex header("(\xEF\xBB\xBF)?[^,]*,open,high,low,close(,volume(,amount)?)?\r?", std::regex::icase);
  std::ifstream file(path);
  string line;
  require(bool(std::getline(file, line)), "can't read " + path);
  require(std::regex_match(line, header), path + " must begin with timestamp,open,high,low,close[,volume[,amount]]");
  const size_t columns = std::ranges::count(line, ',');
  vector<Bar> bars;
  while (std::getline(file, line)) {
    std::erase(line, '\r');
    if (line.empty()) continue;
    vector<string> cells;
    std::istringstream row(line);
    for (string cell; std::getline(row, cell, ',');) cells.push_back(cell);
    require(cells.size() == columns + 1, "this row has other columns than the header: " + line);
    Bar bar{parse_time(cells[0]), {}};
    auto& v = bar.values;
    for (size_t i = 0; i < columns; i++) v[i] = number<double>(cells[i + 1]);
    if (columns == 5) v[5] = v[4] * (v[0] + v[1] + v[2] + v[3]) / 4;
    require(bars.empty() || bar.time > bars.back().time, "bars must come oldest first, each once: " + cells[0]);
    bars.push_back(bar);
  }
  require(bars.size() > 1, path + " holds too few bars");
  return bars;
}

// Minute, hour, weekday (Monday 0), day and month.
std::array<int32_t, 5> calendar_fields(sys_seconds time) {
  const auto day = floor<days>(time);
  const year_month_day date(day);
  const hh_mm_ss clock(time - day);
  return {int32_t(clock.minutes().count()), int32_t(clock.hours().count()), int32_t(weekday(day).iso_encoding() - 1),
          int32_t(unsigned(date.day())), int32_t(unsigned(date.month()))};
}

vector<float> draw_uniforms(size_t count, const char* path) {
  vector<float> uniforms(count);
  if (path) {
    require(std::filesystem::file_size(path) == count * sizeof(float), "UNIFORMS must be float32 [PATHS, HORIZON, 2]");
    std::ifstream file(path, std::ios::binary);
    require(bool(file.read(reinterpret_cast<char*>(uniforms.data()), count * sizeof(float))), "can't read UNIFORMS");
  } else {
    std::mt19937 random(0);
    for (float& uniform : uniforms) uniform = float(random() >> 8) * 0x1p-24f;  // never rounds up to 1
  }
  return uniforms;
}

template <class T>
Ort::Value tensor(vector<T>& values, const vector<int64_t>& shape) {
  const auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor<T>(cpu, values.data(), values.size(), shape.data(), shape.size());
}

int main(int argc, char** argv) try {
  require(argc >= 3 && argc <= 7, "usage: forecast BUNDLE BARS.csv [HORIZON] [PATHS] [TEMPERATURE] [UNIFORMS]");
  const int64_t horizon = argc > 3 ? number<int>(argv[3]) : 24, paths = argc > 4 ? number<int>(argv[4]) : 32;
  vector<float> sampling{argc > 5 ? number<float>(argv[5]) : 1, 0, 1};  // temperature, top-k, top-p

#ifndef _WIN32
  setenv("ORT_DISABLE_TELEMETRY", "1", 0);
#endif
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  env.DisableTelemetryEvents();
  Ort::Session session(env, (std::filesystem::path(argv[1]) / "forecast.onnx").c_str(), Ort::SessionOptions());
  auto limit = [&](const char* key) {
    auto text = session.GetModelMetadata().LookupCustomMetadataMapAllocated(key, Ort::AllocatorWithDefaultOptions());
    return number<int64_t>(text ? text.get() : "");
  };
  require(horizon > 0 && horizon < limit("context"), "HORIZON must be at least 1, and below the model's context");
  require(paths > 0 && paths <= limit("max_paths"), "PATHS must be from 1 to the bundle's max_paths");

  const vector<Bar> bars = read_bars(argv[2]);
  const int64_t lookback = std::min<int64_t>(bars.size(), limit("context") - horizon);
  vector<double> prices;
  vector<sys_seconds> times;
  for (auto bar = bars.end() - lookback; bar != bars.end(); ++bar) {
    prices.insert(prices.end(), bar->values.begin(), bar->values.end());
    times.push_back(bar->time);
  }
  // A market that never closes. A real host knows its own sessions.
  seconds step = seconds::max();
  for (size_t i = 1; i < bars.size(); i++) step = std::min(step, bars[i].time - bars[i - 1].time);
  for (int64_t i = 0; i < horizon; i++) times.push_back(times.back() + step);
  vector<int32_t> calendar;
  for (auto time : times) std::ranges::copy(calendar_fields(time), std::back_inserter(calendar));
  vector<float> uniforms = draw_uniforms(paths * horizon * 2, argc > 6 ? argv[6] : nullptr);

  const char *input_names[] = {"bars", "calendar", "uniforms", "sampling"}, *output_names[] = {"paths", "clipped"};
  const Ort::Value inputs[] = {tensor(prices, {1, lookback, 6}), tensor(calendar, {1, lookback + horizon, 5}),
                               tensor(uniforms, {1, paths, horizon, 2}), tensor(sampling, {3})};
  const auto outputs = session.Run(Ort::RunOptions(), input_names, inputs, 4, output_names, 2);

  if (*outputs[1].GetTensorData<bool>()) std::fputs("warning: the last close is beyond what the model sees\n", stderr);
  const double* sampled = outputs[0].GetTensorData<double>();
  std::puts("timestamp,open,high,low,close,volume,amount");
  for (int64_t i = 0; i < horizon; i++) {
    const sys_seconds time = times[lookback + i];
    const auto [minute, hour, weekday, day, month] = calendar_fields(time);
    const int year = int(year_month_day(floor<days>(time)).year()), second = (time - floor<minutes>(time)).count();
    std::printf("%04d-%02d-%02d %02d:%02d:%02d", year, month, day, hour, minute, second);
    for (int column = 0; column < 6; column++) {
      double sum = 0;
      for (int64_t path = 0; path < paths; path++) sum += sampled[(path * horizon + i) * 6 + column];
      std::printf(",%.12g", sum / paths);
    }
    std::puts("");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
