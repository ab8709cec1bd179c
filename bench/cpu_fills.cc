// The library's own cases: each varies one thing from 2^26 float32 on one thread.
//
// They are also built against earlier revisions, so they use only the released public API.

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "bench/cpu_case.h"
#include "shardinit/cpu.h"

namespace shardinit::bench {
namespace {

/// The scalar kernels take seconds for the full count, and at their pace memory makes no
/// difference.
std::int64_t flat_elements() {
  return cpu::instruction_set() == "scalar" ? kElements / 64 : kElements;
}

struct Fill {
  Distribution distribution;
  Algorithm algorithm = Algorithm::kPhilox;
  DType dtype = DType::kFloat32;
  Shard shard = Shard::whole({flat_elements()});
  Shape byte_strides = Shape();
  int threads = 1;
  Memory memory = Memory::kTouched;
};

void add(const std::string& name, const Fill& fill) {
  const auto run = [fill](void* data) {
    const View out{data, fill.dtype, fill.shard.shape(), fill.byte_strides};
    cpu::fill(out, key(1), fill.distribution, fill.shard, {fill.algorithm, fill.threads});
  };
  add_case(name, fill.shard.size(), size_of(fill.dtype), run, fill.memory);
}

template <class Field, class Value>
Fill with(Fill fill, Field Fill::*field, Value value) {
  fill.*field = std::move(value);
  return fill;
}

/// A revision that predates a dtype has no case for it.
void add_dtype(const std::string& name, const Fill& fill, const std::string& dtype) {
  try {
    add(name + "/" + dtype, with(fill, &Fill::dtype, dtype_named(dtype)));
  } catch (const std::invalid_argument&) {
    return;
  }
}

Shard columns(std::int64_t width) {
  return Shard::block({kElements / width, 8 * width}, {0, width}, {kElements / width, width});
}

void add_variations(const std::string& name, const Fill& fill) {
  add(name, fill);
  add_dtype(name, fill, "bfloat16");
  add_dtype(name, fill, "float16");
  add(name + "/two_threads", with(fill, &Fill::threads, 2));
  add(name + "/columns_128", with(fill, &Fill::shard, columns(128)));
  add(name + "/columns_8", with(fill, &Fill::shard, columns(8)));
}

void add_philox_variations(const std::string& name, const Fill& fill) {
  for (const char* dtype : {"float8_e4m3fn", "float8_e5m2", "float64"})
    add_dtype(name, fill, dtype);
  add(name + "/fresh", with(fill, &Fill::memory, Memory::kFresh));

  constexpr std::int64_t kSide = 8192;
  constexpr std::int64_t kHuge = std::int64_t{1} << 60;
  const std::vector<std::pair<std::string, Shard>> shards = {
      {"/rows", Shard::block({8 * kSide, kSide}, {kSide, 0}, {kSide, kSide})},
      {"/block", Shard::block({2 * kSide, 4 * kSide}, {kSide, kSide}, {kSide, kSide})},
      {"/far_offset", Shard::flat({kHuge}, kHuge / 2 - kElements / 2, kElements)},
      {"/odd_offset", Shard::flat({kHuge}, 12345, kElements)}};
  for (const auto& [variation, shard] : shards)
    add(name + variation, with(fill, &Fill::shard, shard));
  add(name + "/transposed", with(with(fill, &Fill::shard, Shard::whole({kSide, kSide})),
                                 &Fill::byte_strides, Shape{4, 4 * kSide}));
}

/// 512 tensors of 64 KiB, each too small to be worth a second thread.
void add_small_tensors(const std::string& name, int threads) {
  constexpr std::int64_t kTensor = std::int64_t{128} * 128;
  std::vector<Parameter> parameters(512, {"", {128, 128}, TruncatedNormal{}});
  for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i].name = std::to_string(i);
  add_case(name, 512 * kTensor, 4, [=](void* data) {
    std::vector<View> buffers(parameters.size());
    for (std::size_t i = 0; i < buffers.size(); ++i)
      buffers[i] = view(std::span(static_cast<float*>(data) + i * kTensor, kTensor));
    cpu::fill(buffers, key(1), parameters, {}, 0, {.threads = threads});
  });
}

bool add_all() {
  const std::vector<std::pair<std::string, Distribution>> distributions = {
      {"uniform", Uniform{-1, 1}},
      {"normal", Normal{0, 0.02}},
      {"truncated", TruncatedNormal{0, 0.02}}};
  for (const auto& [work, distribution] : distributions) {
    const Fill fill{distribution};
    add_variations("philox/" + work, fill);
    add_philox_variations("philox/" + work, fill);
    add_variations("threefry/" + work, with(fill, &Fill::algorithm, Algorithm::kThreefry));
  }
  for (const Size& size : kSizes) {
    add(std::string("philox/uniform/") + size.name,
        with(Fill{Uniform{-1, 1}}, &Fill::shard, Shard::whole({size.elements})));
  }
  add("philox/bits", with(Fill{Bits{}}, &Fill::dtype, DType::kUint32));
  add("threefry/bits", Fill{Bits{}, Algorithm::kThreefry, DType::kUint32});
  add("philox/truncated/3_sigma", Fill{TruncatedNormal{0, 0.02, -3, 3}});
  add_small_tensors("philox/small_tensors", 1);
  add_small_tensors("philox/small_tensors/two_threads", 2);
  return true;
}

[[maybe_unused]] const bool kAdded = add_all();

}  // namespace
}  // namespace shardinit::bench
