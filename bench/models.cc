// The model call and the batch, each beside one plain draw of as many elements, in touched memory.
// Prints a suite's samples: seconds, and for the model call the rise in resident memory too.

#include <malloc.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "bench/cpu_case.h"
#include "examples/llama.h"

namespace shardinit::bench {
namespace {

using Call = std::function<void()>;
using Samples = std::map<std::string, std::vector<double>>;

constexpr Normal kNormal{0, 0.02};

/// Has the two take turns, after one untimed call of each.
void compare(const std::string& name, const Call& call, const Call& one_draw, int rounds,
             Samples& samples) {
  for (int round = -1; round < rounds; ++round) {
    for (const auto& [suffix, timed] : {std::pair{"/call", &call}, {"/one_draw", &one_draw}}) {
      const auto start = std::chrono::steady_clock::now();
      (*timed)();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      if (round >= 0) samples[name + suffix].push_back(taken.count());
    }
  }
}

double resident_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word && word != field;) {
  }
  status >> kibibytes;
  return kibibytes * 1024;
}

double rise_in_memory(const Call& call) {
  malloc_trim(0);  // Memory that malloc has kept would hide the peak.
  std::ofstream("/proc/self/clear_refs") << "5";
  const double before = resident_bytes("VmRSS:");
  call();
  return resident_bytes("VmHWM:") - before;
}

/// Rank 0 of the example's mesh has ten layers and the embedding.
void time_llama(const std::string& name, const cpu::Options& options, Samples& samples) {
  const llama::Parallelism ranks;
  const Mesh mesh = ranks.mesh();
  const std::vector<Weight> model = llama::describe({}, ranks);
  std::int64_t count = 0;
  for (const Weight& weight : model) count += local_size(weight, mesh, 0);

  auto* next = static_cast<std::uint16_t*>(touched_memory(count * 2));
  const View all{next, DType::kBfloat16, {count}};
  std::vector<View> buffers;
  for (const Weight& weight : model) {
    buffers.push_back({next, DType::kBfloat16, local_shape(weight, mesh, 0)});
    next += local_size(weight, mesh, 0);
  }
  const Call call = [&] { cpu::fill(buffers, key(1), model, mesh, 0, options); };
  compare(
      name, call, [&] { cpu::fill(all, key(1), kNormal, Shard::whole({count}), options); }, 9,
      samples);
  samples[name + "/bytes"] = {rise_in_memory(call)};
}

void time_batch(const std::string& name, const cpu::Options& options, Samples& samples) {
  constexpr std::int64_t kTensors = 10000;
  constexpr std::int64_t kCount = kTensors * 16 * 16;
  auto* const data = static_cast<float*>(touched_memory(kCount * 4));
  std::vector<Fill> batch;
  for (std::int64_t i = 0; i < kTensors; ++i) {
    batch.push_back(
        {view(data + i * 16 * 16, {16, 16}), key(1).fold_in(i), kNormal, Shard::whole({16, 16})});
  }
  compare(
      name, [&] { cpu::fill(batch, options); },
      [&] { cpu::fill(view(data, kCount), key(1), kNormal, Shard::whole({kCount}), options); }, 51,
      samples);
}

void print(const Samples& samples) {
  const char* before_case = "{";
  for (const auto& [name, figures] : samples) {
    std::cout << std::exchange(before_case, ", ") << '"' << name << "\": ";
    const char* before_figure = "[";
    for (const double figure : figures) std::cout << std::exchange(before_figure, ", ") << figure;
    std::cout << ']';
  }
  std::cout << "}\n";
}

}  // namespace
}  // namespace shardinit::bench

int main() {  // NOLINT(bugprone-exception-escape)
  shardinit::bench::Samples samples;
  for (const int threads : {1, 2}) {
    const std::string suffix = "/" + std::to_string(threads);
    shardinit::bench::time_llama("llama" + suffix, {.threads = threads}, samples);
    shardinit::bench::time_batch("batch" + suffix, {.threads = threads}, samples);
  }
  shardinit::bench::print(samples);
}
