// The vector kernels. Highway includes this file again for each target.

// Only Highway's headers are used, so that nobody has to link or ship its library. Its assertions
// would call into that.
#define HWY_IS_DEBUG_BUILD 0

#include <hwy/detect_compiler_arch.h>

// Only targets with a true fused multiply-add and vectors of a fixed size get kernels. Highway
// needs its fallbacks to stay enabled all the same.
#define SHARDINIT_TARGETS (HWY_AVX3 | HWY_AVX2 | (HWY_ARCH_ARM_A64 * HWY_NEON))
#define HWY_DISABLED_TARGETS (~(SHARDINIT_TARGETS | HWY_EMU128 | HWY_SCALAR))

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#include "core/conversions.h"
#include "core/divide_up.h"
#include "core/kernel_list.h"
#include "core/philox/coefficients.h"
#include "core/portable.h"
#include "core/scalar.h"
#include "core/threefry/coefficients.h"
#include "core/words.h"
#include "cpu/kernels.h"
#include "cpu/processor.h"
#include "cpu/table.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/vector_kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
// clang-format on

#if HWY_TARGET & SHARDINIT_TARGETS
HWY_BEFORE_NAMESPACE();
namespace shardinit::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using detail::Coefficients;
using detail::Finish;
using detail::Formula;
using detail::is_narrow;
using detail::KernelSpec;
using detail::Line;
using detail::Masses;

// Each of these uses those before it.
// clang-format off
#include "cpu/lanes-inl.h"
#include "cpu/philox_lanes-inl.h"
#include "cpu/philox-inl.h"
#include "cpu/threefry-inl.h"
#include "cpu/float8-inl.h"
#include "cpu/stores-inl.h"
#include "core/transforms-inl.h"
#include "cpu/outputs-inl.h"
#include "cpu/steps-inl.h"
// clang-format on

template <Algorithm kAlgorithm, bool kFirstWord>
using GeneratorOf =
    std::conditional_t<kAlgorithm == Algorithm::kPhilox, Philox, Threefry<kFirstWord>>;

/// The words of rows of consecutive quads.
template <class Generator>
class Consecutive {
 public:
  static constexpr int kTurns = Generator::kTurns;

  SHARDINIT_PORTABLE Consecutive(Key key, QuadRows rows)
      : generator_(key, rows.first), rows_(rows), steps_left_(rows.steps_in_row) {}

  /// The generator can be given `other_work` to do between its rounds.
  SHARDINIT_PORTABLE void next(std::uint32_t* words, auto... other_work) {
    if (steps_left_-- == 0) [[unlikely]] {
      rows_.first += rows_.stride;
      generator_.seek(rows_.first);
      steps_left_ = rows_.steps_in_row - 1;
    }
    generator_.next(words, other_work...);
  }

 private:
  Generator generator_;
  QuadRows rows_;
  std::int64_t steps_left_;
};

/// The words of the quads in a list.
template <class Generator>
class Listed {
 public:
  static constexpr int kTurns = Generator::kTurns;

  SHARDINIT_PORTABLE Listed(Key key, const std::uint64_t* quads)
      : generator_(key, 0), quads_(quads) {}

  SHARDINIT_PORTABLE void next(std::uint32_t* words, auto... other_work) {
    generator_.listed(quads_, words, other_work...);
    quads_ += kStep / detail::kQuad;
  }

 private:
  Generator generator_;
  const std::uint64_t* quads_;
};

template <class Source>
HWY_NOINLINE void call_next(Source& source, std::uint32_t* HWY_RESTRICT words) {
  source.next(words);
}

// The kernels copy their coefficients: the stores could alias the originals, which would then be
// loaded again for every pack.

template <class Tag, class Output, class Source, class Start>
void generate(const KernelSpec& spec, Key key, Start start, Destination destination) {
  const Coefficients c = spec.coefficients;
  Output out(spec, destination);
  Source source(key, start);
  for (std::int64_t done = 0; done < destination.count; done += kStep) {
    alignas(kCacheLine) std::uint32_t words[kStep];
    if constexpr (kFuses<Tag::kAlgorithm> || Tag::kFormula == Formula::kConstant) {
      source.next(words);  // A constant ignores them, and the compiler drops this.
    } else {
      call_next(source, words);
    }
    write_step<Tag>(c, words, out);
  }
}

template <class Tag, class Output>
HWY_NOINLINE void transform_words(const KernelSpec& spec, const std::uint32_t* words,
                                  Destination destination) {
  const Coefficients c = spec.coefficients;
  Output out(spec, destination);
  for (std::int64_t done = 0; done < destination.count; done += kLanesInPack) {
    out.put(transform_at<Tag>(words + done, c), 0);
    out.flush(1);
  }
}

#include "cpu/table-inl.h"

#if HWY_TARGET == HWY_AVX3
#include "cpu/frames-inl.h"
#include "cpu/overlap-inl.h"
#include "cpu/philox_overlap-inl.h"
#include "cpu/threefry_overlap-inl.h"
#endif

/// `generate`, or a loop that overlaps its steps where the formula and the target have one.
template <class Tag, class Output, class Source, class Start>
constexpr auto fastest_generate() {
#if HWY_TARGET == HWY_AVX3
  if constexpr (Tag::kFormula == Formula::kUniform)
    return in_placed_frame<generate_in_stages<UniformStages<Tag>, Tag, Output, Source, Start>,
                           Start>;
  else if constexpr (Tag::kFormula == Formula::kNormal || Tag::kFormula == Formula::kCentralNormal)
    return in_placed_frame<generate_normal<Tag, Output, Source, Start>, Start>;
  else if constexpr (Tag::kFormula == Formula::kJaxUniform && Tag::kDType == DType::kFloat32)
    return in_placed_frame<generate_in_stages<JaxUniformStages, Tag, Output, Source, Start>, Start>;
  else if constexpr (Tag::kFormula == Formula::kJaxNormal && Tag::kDType == DType::kFloat32)
    return in_placed_frame<generate_in_stages<JaxNormalStages, Tag, Output, Source, Start>, Start>;
  else
    return generate<Tag, Output, Source, Start>;
#else
  return generate<Tag, Output, Source, Start>;
#endif
}

template <class Generator>
void listed_words(Key key, const std::uint64_t* quads, std::uint32_t* words, std::int64_t count) {
  Listed<Generator> source(key, quads);
  for (std::int64_t done = 0; done < count; done += kStep) call_next(source, words + done);
}

template <Algorithm kAlgorithm, bool kFirstWord = false>
void words_of_keys(const std::uint32_t* keys, std::uint64_t index, std::uint32_t* words,
                   std::int64_t count) {
  detail::words_of_keys<kAlgorithm, kFirstWord>(keys, index, words, count);
}

/// For rows that each touch `width` quads, which divides a vector's lanes.
std::uint64_t* list_narrow_rows(const Rows& rows, std::uint64_t width, std::uint64_t* list) {
  const int shift = std::countr_zero(width);
  const std::uint64_t stride = rows.index_stride / detail::kQuad;
  std::uint64_t first[kQuadLanes];
  for (std::uint64_t lane = 0; lane < kQuadLanes; ++lane)
    first[lane] = rows.index / detail::kQuad + (lane >> shift) * stride + (lane & (width - 1));
  const QuadVector rise = hn::Set(QuadTag(), (std::uint64_t{kQuadLanes} >> shift) * stride);
  std::uint64_t* const end = list + (rows.count << shift);
  for (QuadVector quads = hn::LoadU(QuadTag(), first); list < end; list += kQuadLanes) {
    hn::StoreU(quads, QuadTag(), list);
    quads = hn::Add(quads, rise);
  }
  return end;
}

std::uint64_t* list_quads(const Rows& given, std::uint64_t* list) {
  const Rows rows = given;
  const auto width = static_cast<std::uint64_t>(quads_spanned(rows.index, rows.length));
  if (rows.count >= kLeastRowsListedTogether && rows.index_stride % detail::kQuad == 0 &&
      width <= kQuadLanes && std::has_single_bit(width))
    return list_narrow_rows(rows, width, list);

  const QuadVector lanes = hn::Iota(QuadTag(), 0);
  std::uint64_t index = rows.index;
  for (std::int64_t row = 0; row < rows.count; ++row, index += rows.index_stride) {
    std::uint64_t* const end = list + quads_spanned(index, rows.length);
    // Whole vectors, whatever the count: the next row overwrites the surplus.
    for (QuadVector quads = hn::Add(lanes, hn::Set(QuadTag(), index / detail::kQuad)); list < end;
         list += kQuadLanes) {
      hn::StoreU(quads, QuadTag(), list);
      quads = hn::Add(quads, hn::Set(QuadTag(), kQuadLanes));
    }
    list = end;
  }
  return list;
}

template <class Tag, class Output, bool kFirstWord = false>
Kernels kernels_of() {
  using Generator = GeneratorOf<Tag::kAlgorithm, kFirstWord>;
  return {kStep,
          kLanesInPack,
          fastest_generate<Tag, Output, Consecutive<Generator>, QuadRows>(),
          fastest_generate<Tag, Output, Listed<Generator>, const std::uint64_t*>(),
          listed_words<Generator>,
          words_of_keys<Tag::kAlgorithm, kFirstWord>,
          transform_words<Tag, Output>,
          list_quads};
}

template <class Codes, std::int64_t kSize>
Kernels table_kernels() {
  return {kStep,
          kLanesInPack,
          generate_by_table<Codes, kSize, Consecutive<Threefry<>>, QuadRows>,
          generate_by_table<Codes, kSize, Listed<Threefry<>>, const std::uint64_t*>,
          listed_words<Threefry<>>,
          words_of_keys<Algorithm::kThreefry>,
          transform_by_table<Codes, kSize>,
          list_quads};
}

}  // namespace

Kernels kernels_for(const KernelSpec& spec, Values values) {
  if (values == Values::kFromTable) {
    return visit_table(spec, []<class Codes, class Size>(Codes, Size) {
      return table_kernels<Codes, Size::value>();
    });
  }
  if (spec.takes_first_word) {
    using Bits = detail::KernelTag<Formula::kThreefryBits, DType::kUint32>;
    return kernels_of<Bits, PlainOutput<Bits::kDType>, true>();
  }
  if (spec.finish) {
    return detail::visit_draw(spec.formula, spec.finish->working,
                              []<class Tag>(Tag) { return kernels_of<Tag, FinishingOutput>(); });
  }
  return detail::visit_kernel(
      spec, []<class Tag>(Tag) { return kernels_of<Tag, PlainOutput<Tag::kDType>>(); });
}

}  // namespace shardinit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace shardinit::cpu {
namespace {

using KernelsFor = Kernels (*)(const detail::KernelSpec&, Values);

// Highway's own dispatch has one choice for the whole process, which SHARDINIT_ISA and the tests
// would change under its other users. This is null for a set that was not compiled.
KernelsFor compiled_for(InstructionSet set) {
  if (set == InstructionSet::kAvx512) return HWY_CHOOSE_AVX3(kernels_for);
  if (set == InstructionSet::kAvx2) return HWY_CHOOSE_AVX2(kernels_for);
  return HWY_CHOOSE_NEON(kernels_for);
}

}  // namespace

Kernels vector_kernels(const detail::KernelSpec& spec, Values values, InstructionSet set) {
  return compiled_for(set)(spec, values);
}

bool is_supported(InstructionSet set) {
  return set == InstructionSet::kScalar || (compiled_for(set) != nullptr && processor_has(set));
}

void flush_streaming() { hwy::FlushStream(); }

}  // namespace shardinit::cpu
#endif
