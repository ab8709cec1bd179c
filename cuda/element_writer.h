#pragma once

// From counters to stores: the loop in which a thread spends nearly all its time.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "cuda/finish_tags.h"
#include "cuda/generator.h"
#include "cuda/grid_plan.h"
#include "cuda/lanes.h"
#include "cuda/opaque.h"
#include "cuda/shared_finish.h"

namespace shardinit::cuda {

/// The bytes of one vector store.
struct alignas(kVectorBytes) Vector {
  std::uint32_t words[4];
};

/// Two neighbouring elements. One instruction rounds and joins two 16-bit floats.
template <DType kDType>
SHARDINIT_PORTABLE auto to_pair(float first, float second) {
#ifdef __CUDA_ARCH__
  if constexpr (kDType == DType::kBfloat16)
    return __floats2bfloat162_rn(first, second);
  else if constexpr (kDType == DType::kFloat16)
    return __floats2half2_rn(first, second);
  else
#endif
    return std::array{detail::to_stored<kDType>(first), detail::to_stored<kDType>(second)};
}

template <DType kDType>
using Pair = decltype(to_pair<kDType>(0, 0));

/// `to_pair` after a clamp. For 16-bit floats that takes one instruction for each bound. They put
/// -0 below +0, so a bound that rounds to a zero still acts as it would have before the rounding.
template <DType kDType>
SHARDINIT_PORTABLE Pair<kDType> to_clamped_pair(float first, float second, float min, float max) {
#ifdef __CUDA_ARCH__
  if constexpr (size_of(kDType) == 2)
    return __hmin2(__hmax2(to_pair<kDType>(first, second), to_pair<kDType>(min, min)),
                   to_pair<kDType>(max, max));
  else
#endif
    return to_pair<kDType>(fminf(fmaxf(first, min), max), fminf(fmaxf(second, min), max));
}

/// Most kernels read the spec where it lies. A 16-bit kernel with a finish's steps gets a copy in
/// registers, because loading its many constants would cost nearly two instructions an element.
template <class Tag>
SHARDINIT_PORTABLE decltype(auto) constants_for(const detail::KernelSpec& spec) {
  if constexpr (kHasOwnSteps<Tag> && size_of(Tag::kDType) == 2 && !kHasTable<Tag>) {
    detail::KernelSpec copy = spec;
    detail::Finish& finish = *copy.finish;
    for (detail::Line* line :
         {&copy.coefficients.inner, &copy.coefficients.outer, &copy.coefficients.rescale,
          &finish.first, &finish.middle, &finish.last})
      *line = {pinned(line->slope), pinned(line->intercept)};
    for (float* number : {&finish.divisor, &finish.reciprocal, &finish.min, &finish.max})
      *number = pinned(*number);
    return copy;
  } else {
    return spec;
  }
}

/// One or more chunks, evenly spaced, the first at a multiple of a vector.
struct Chunks {
  std::uint64_t index = 0;
  std::byte* address = nullptr;
  std::uint64_t end = 0;  ///< An index that the last chunk lies before, by a quad or more.
  Step step;
};

template <class Tag, class Memory>
class ElementWriter {
 public:
  using Element = detail::Stored<Tag::kDType>;

  SHARDINIT_PORTABLE ElementWriter(const BoundPlan& bound, Key key, Memory memory)
      : spec_(constants_for<Tag>(bound.plan.spec)), key_(key), memory_(memory) {}

  SHARDINIT_PORTABLE void write_chunks(const Chunks& chunks) {
    if (chunks.index % detail::kQuad == 0) {
      write_chunks<false>(chunks);
    } else {
      write_chunks<true>(chunks);
    }
  }

  [[nodiscard]] SHARDINIT_PORTABLE std::array<Element, detail::kQuad> elements_of(
      std::uint64_t quad) const {
    const lanes::Words words = Generator<Tag::kAlgorithm>(key_).words_of(quad);
    if constexpr (kHasTable<Tag>)
      return looked_up(words);
    else
      return elements_of(words);
  }

  /// Works out four entries of the table, from code `first` on.
  SHARDINIT_PORTABLE void write_entries(unsigned first) {
    lanes::Words words;
    SHARDINIT_UNROLL
    for (unsigned i = 0; i < detail::kQuad; ++i) words.v[i] = CodesOf<Tag>::word_with(first + i);
    const auto elements = elements_of(words);
    SHARDINIT_UNROLL
    for (unsigned i = 0; i < detail::kQuad; ++i) memory_.table()[first + i] = elements[i];
  }

  SHARDINIT_PORTABLE void store(std::byte* address, Element element) {
    memory_.store(address, element);
  }

 private:
  static constexpr unsigned kChunk = elements_in_chunk(Tag::kDType);
  static constexpr unsigned kQuads = kChunk / detail::kQuad;

  /// Where memory and the counter disagree on alignment, each chunk straddles one more quad.
  template <bool kStraddles>
  SHARDINIT_PORTABLE void write_chunks(const Chunks& chunks) {
    const Generator<Tag::kAlgorithm> generator(key_);
    const auto phase = static_cast<unsigned>(chunks.index % detail::kQuad);
    const Step step{opaque(chunks.step.quads), opaque(chunks.step.bytes)};
    std::uint64_t quad = chunks.index / detail::kQuad;
    std::byte* address = chunks.address;
    SHARDINIT_NO_UNROLL
    while (true) {
      if constexpr (kHasSharedFinish<Tag> && kQuads > 1) {
        write_quad_by_quad<kStraddles>(generator, quad, phase, address);
      } else {
        write_chunk<kStraddles>(generator, quad, phase, address);
      }
      quad += step.quads;
      if (quad >= chunks.end / detail::kQuad) return;
      address += step.bytes;
    }
  }

  template <bool kStraddles>
  SHARDINIT_PORTABLE void write_chunk(const Generator<Tag::kAlgorithm>& generator,
                                      std::uint64_t quad, unsigned phase, std::byte* address) {
    lanes::Words words[kQuads + 1];
    SHARDINIT_UNROLL
    for (unsigned q = 0; q < kQuads + (kStraddles ? 1 : 0); ++q)
      words[q] = generator.words_of(quad + q);
    const auto words_of_quad = [&](unsigned q) {
      return kStraddles ? between(words[q], words[q + 1], phase) : words[q];
    };
    if constexpr (kHasTable<Tag>) {
      Vector vector;
      SHARDINIT_UNROLL
      for (unsigned q = 0; q < kQuads; ++q)
        memcpy(vector.words + 2 * q, looked_up(words_of_quad(q)).data(), sizeof vector / kQuads);
      memory_.store(address, vector);
    } else {
      lanes::Floats values[kQuads];
      SHARDINIT_UNROLL
      for (unsigned q = 0; q < kQuads; ++q) values[q] = values_of(words_of_quad(q));
      store_chunk(address, values);
    }
  }

  [[nodiscard]] SHARDINIT_PORTABLE std::array<Element, detail::kQuad> looked_up(
      lanes::Words words) const {
    std::array<Element, detail::kQuad> elements{};
    SHARDINIT_UNROLL
    for (unsigned i = 0; i < detail::kQuad; ++i)
      elements[i] = memory_.table()[CodesOf<Tag>::of(words.v[i])];
    return elements;
  }

  /// A chunk of float8 in a loop, so that a kernel with every formula holds each only once. The
  /// vector's words move down, because an index would put them in local memory.
  template <bool kStraddles>
  SHARDINIT_PORTABLE void write_quad_by_quad(const Generator<Tag::kAlgorithm>& generator,
                                             std::uint64_t quad, unsigned phase,
                                             std::byte* address) {
    Vector vector{};
    lanes::Words before = kStraddles ? generator.words_of(quad++) : lanes::Words(0);
    SHARDINIT_NO_UNROLL
    for (unsigned q = 0; q < kQuads; ++q) {
      const lanes::Words words = generator.words_of(quad + q);
      const auto elements = elements_of(kStraddles ? between(before, words, phase) : words);
      before = words;
      vector = {{vector.words[1], vector.words[2], vector.words[3], 0}};
      static_assert(sizeof elements == sizeof vector.words[3]);
      memcpy(&vector.words[3], elements.data(), sizeof elements);
    }
    memory_.store(address, vector);
  }

  [[nodiscard]] SHARDINIT_PORTABLE std::array<Element, detail::kQuad> elements_of(
      lanes::Words words) const {
    const lanes::Floats values = values_of(words);
    const Pair<Tag::kDType> pairs[] = {pair_of(values, 0), pair_of(values, 2)};
    std::array<Element, detail::kQuad> elements{};
    memcpy(elements.data(), pairs, sizeof pairs);
    return elements;
  }

  /// The four words from `phase`, which is 1 to 3, on. It selects them, because an index known only
  /// at run time would move the words to local memory.
  static SHARDINIT_PORTABLE lanes::Words between(lanes::Words a, lanes::Words b, unsigned phase) {
    const std::uint32_t both[] = {a.v[1], a.v[2], a.v[3], b.v[0], b.v[1], b.v[2]};
    lanes::Words words;
    SHARDINIT_UNROLL
    for (unsigned i = 0; i < detail::kQuad; ++i)
      words.v[i] = phase == 1 ? both[i] : phase == 2 ? both[i + 1] : both[i + 2];
    return words;
  }

  /// A FinishTag's clamp is left to `pair_of`.
  [[nodiscard]] SHARDINIT_PORTABLE lanes::Floats values_of(lanes::Words words) const {
    if constexpr (kHasOwnFinish<Tag>) {
      const lanes::Floats drawn = lanes::transform<typename Tag::Draw>(words, spec_.coefficients);
      if constexpr (kHasOwnSteps<Tag>)
        return lanes::finish_arithmetic<Tag::kWorking, false>(drawn, *spec_.finish);
      else
        return lanes::round_to<Tag::kWorking>(drawn);
    } else if constexpr (kHasSharedFinish<Tag>) {
      return shared_finish_values<Tag::kAlgorithm, Tag::kDType>(words, spec_);
    } else {
      return lanes::transform<Tag>(words, spec_.coefficients);
    }
  }

  [[nodiscard]] SHARDINIT_PORTABLE Pair<Tag::kDType> pair_of(const lanes::Floats& values,
                                                             unsigned first) const {
    if constexpr (kHasOwnSteps<Tag>) {
      const detail::Finish& finish = *spec_.finish;
      return to_clamped_pair<Tag::kDType>(values.v[first], values.v[first + 1], finish.min,
                                          finish.max);
    } else {
      return to_pair<Tag::kDType>(values.v[first], values.v[first + 1]);
    }
  }

  SHARDINIT_PORTABLE void store_chunk(std::byte* address, const lanes::Floats (&values)[kQuads]) {
    Pair<Tag::kDType> pairs[kChunk / 2];
    SHARDINIT_UNROLL
    for (unsigned q = 0; q < kQuads; ++q) {
      pairs[2 * q] = pair_of(values[q], 0);
      pairs[2 * q + 1] = pair_of(values[q], 2);
    }
    Vector vectors[sizeof pairs / kVectorBytes];
    memcpy(vectors, pairs, sizeof vectors);
    SHARDINIT_UNROLL
    for (const Vector& vector : vectors) {
      memory_.store(address, vector);
      address += kVectorBytes;
    }
  }

  decltype(constants_for<Tag>(std::declval<const detail::KernelSpec&>())) spec_;
  Key key_;
  Memory memory_;
};

}  // namespace shardinit::cuda
