// The kernels for processors without FMA vectors, and the reference for all the others.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/portable.h"
#include "core/scalar.h"
#include "core/words.h"
#include "cpu/kernels.h"
#include "cpu/table.h"

namespace shardinit::cpu {
namespace {

using detail::KernelSpec;
using detail::kQuad;

template <DType kDType>
void store(float value, std::byte* first, std::int64_t position) {
  const auto element = detail::to_stored<kDType>(value);
  std::memcpy(first + position * size_of(kDType), &element, sizeof element);
}

template <class Tag>
void transform(const KernelSpec& spec, const std::uint32_t* words, Destination out) {
  // A uniform's work is so short that a turn of the loop for each element would show.
  constexpr std::int64_t kAtATime = Tag::kFormula == detail::Formula::kUniform ? kQuad : 1;
  for (std::int64_t first = 0; first < out.count; first += kAtATime) {
    SHARDINIT_UNROLL
    for (std::int64_t i = first; i < first + kAtATime; ++i)
      store<Tag::kDType>(detail::scalar::transform<Tag>(words[i], spec.coefficients), out.data, i);
  }
}

template <DType kWorking, DType kStored>
void store_finished(const detail::Finish& finish, const float* values, Destination out) {
  for (std::int64_t i = 0; i < out.count; ++i) {
    store<kStored>(detail::scalar::finished<kWorking, kStored, true>(values[i], finish), out.data,
                   i);
  }
}

template <class Tag>
void transform_and_finish(const KernelSpec& spec, const std::uint32_t* words, Destination out) {
  const auto store_values =
      detail::visit_dtypes(spec.finish->working, spec.dtype, [](auto working, auto stored) {
        return &store_finished<decltype(working)::value, decltype(stored)::value>;
      });
  float values[kMaxStep];
  for (std::int64_t done = 0; done < out.count; done += kMaxStep) {
    const std::int64_t count = std::min(kMaxStep, out.count - done);
    for (std::int64_t i = 0; i < count; ++i)
      values[i] = detail::scalar::transform<Tag>(words[done + i], spec.coefficients);
    store_values(*spec.finish, values, {out.data + done * size_of(spec.dtype), count});
  }
}

template <class Codes, std::int64_t kSize>
void transform_by_table(const KernelSpec& /*spec*/, const std::uint32_t* words, Destination out) {
  look_up_each<Codes, kSize>(out.table, words, out.count, out.data);
}

template <Algorithm kAlgorithm, bool kFirstWord>
void listed_words(Key key, const std::uint64_t* quads, std::uint32_t* words, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kQuad)
    detail::quad_words<kAlgorithm, kFirstWord>(key, *quads++, words + i);
}

/// The counters share their high word, which lets the compiler use whatever vectors it has.
template <Algorithm kAlgorithm, bool kFirstWord>
void consecutive_words(Key key, std::uint64_t quad, std::uint32_t* words, std::int64_t count) {
  if constexpr (kAlgorithm == Algorithm::kPhilox) {
    detail::Counter counter = detail::split(quad);
    for (std::int64_t i = 0; i < count; i += kQuad, ++counter.low)
      detail::philox_quad(key, counter, words + i);
  } else {
    static_assert(kAlgorithm == Algorithm::kThreefry);
    detail::Counter counter = detail::split(quad * kQuad);
    for (std::int64_t i = 0; i < count; ++i, ++counter.low)
      words[i] = detail::threefry_word<kFirstWord>(key, counter);
  }
}

/// Words are made many at a time, because each multiply-add of a transform may be a call that
/// spills the generator's registers. `make_words` takes the number of quads that are done.
template <class Tag, auto kTransform, class MakeWords>
void generate(const KernelSpec& spec, Destination out, MakeWords make_words) {
  std::uint32_t words[kMaxStep]{};
  for (std::int64_t done = 0; done < out.count; done += kMaxStep) {
    const std::int64_t count = std::min(kMaxStep, out.count - done);
    if constexpr (Tag::kFormula != detail::Formula::kConstant)
      make_words(static_cast<std::uint64_t>(done / kQuad), words, count);
    kTransform(spec, words, {out.data + done * size_of(spec.dtype), count, false, out.table});
  }
}

template <class Tag, auto kTransform, bool kFirstWord>
void listed(const KernelSpec& spec, Key key, const std::uint64_t* quads, Destination out) {
  generate<Tag, kTransform>(
      spec, out, [=](std::uint64_t done, std::uint32_t* words, std::int64_t count) {
        listed_words<Tag::kAlgorithm, kFirstWord>(key, quads + done, words, count);
      });
}

template <class Tag, auto kTransform, bool kFirstWord>
void consecutive(const KernelSpec& spec, Key key, QuadRows rows, Destination out) {
  const std::int64_t length = std::min(rows.steps_in_row, out.count / kQuad) * kQuad;
  for (std::int64_t start = 0; start < out.count; start += length, rows.first += rows.stride) {
    const Destination row{out.data + start * size_of(spec.dtype),
                          std::min(length, out.count - start), false, out.table};
    generate<Tag, kTransform>(
        spec, row, [&](std::uint64_t done, std::uint32_t* words, std::int64_t count) {
          consecutive_words<Tag::kAlgorithm, kFirstWord>(key, rows.first + done, words, count);
        });
  }
}

std::uint64_t* list_quads(const Rows& rows, std::uint64_t* list) {
  std::uint64_t index = rows.index;
  for (std::int64_t row = 0; row < rows.count; ++row, index += rows.index_stride) {
    std::uint64_t* const end = list + quads_spanned(index, rows.length);
    std::iota(list, end, index / kQuad);
    list = end;
  }
  return list;
}

template <class Tag, auto kTransform, bool kFirstWord = false>
Kernels kernels_of() {
  return {kQuad,
          kQuad,
          consecutive<Tag, kTransform, kFirstWord>,
          listed<Tag, kTransform, kFirstWord>,
          listed_words<Tag::kAlgorithm, kFirstWord>,
          detail::words_of_keys<Tag::kAlgorithm, kFirstWord>,
          kTransform,
          list_quads};
}

}  // namespace

Kernels scalar_kernels(const KernelSpec& spec, Values values) {
  if (values == Values::kFromTable) {
    using AnyCoded = detail::KernelTag<detail::Formula::kJaxNormal, DType::kBfloat16>;
    return visit_table(spec, []<class Codes, class Size>(Codes, Size) {
      return kernels_of<AnyCoded, transform_by_table<Codes, Size::value>>();
    });
  }
  if (spec.takes_first_word) {
    using Bits = detail::KernelTag<detail::Formula::kThreefryBits, DType::kUint32>;
    return kernels_of<Bits, transform<Bits>, true>();
  }
  if (spec.finish) {
    return detail::visit_draw(spec.formula, spec.finish->working, []<class Tag>(Tag) {
      return kernels_of<Tag, transform_and_finish<Tag>>();
    });
  }
  return detail::visit_kernel(spec,
                              []<class Tag>(Tag) { return kernels_of<Tag, transform<Tag>>(); });
}

}  // namespace shardinit::cpu
