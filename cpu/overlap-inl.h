// What the loops share that transform earlier steps between a generator's rounds. Part of
// vector_kernels.cc, on AVX-512 only: they need its 32 registers.
//
// A transform is a long chain of dependent instructions. Placed right after its own words, it fills
// an Intel core's scheduler with instructions that must wait, and the next step's rounds cannot
// start. Here each round comes with a share of work whose inputs have been ready for a step. That
// also spreads the divisions and the stores evenly.

inline constexpr int kVectorsInStep = kStep / kLanes;

/// The lane types and the transforms again, with one vector in a pack.
namespace single {
inline constexpr int kPack = 1;
// clang-format off
#include "cpu/lanes-inl.h"
#include "core/transforms-inl.h"
// clang-format on

SHARDINIT_PORTABLE Floats as_pack(FloatVector vector) {
  Floats pack;
  pack.v[0] = vector;
  return pack;
}
}  // namespace single

/// Puts out vector `i` of a step. Unless the output takes it alone, it waits in `pack` until that
/// is full.
template <class Output>
SHARDINIT_PORTABLE void put_in_turn(FloatVector values, int i, Floats& pack, Output& out) {
  if constexpr (Output::kTakesVectors) {
    out.put_vector(values, i);
  } else {
    pack.v[i % kPack] = values;
    if (i % kPack == kPack - 1) out.put(pack, i / kPack);
  }
}

/// Makes each step's words while it takes the step before through the stages, a vector at a time.
template <class Stages, class Tag, class Output, class Source, class Start>
HWY_NOINLINE std::size_t generate_in_stages(const KernelSpec& spec, Key key, Start start,
                                            Destination destination, Frame frame) {
  alignas(kCacheLine) std::uint32_t buffers[2][kStep];
  if (const std::size_t descent = wanted_descent(frame, buffers, destination.data)) return descent;

  const Coefficients c = spec.coefficients;
  Output out(spec, destination);
  Source source(key, start);
  std::uint32_t* words = buffers[0];
  std::uint32_t* next_words = buffers[1];

  call_next(source, words);
  for (std::int64_t made = kStep; made < destination.count; made += kStep) {
    Stages stages;
    source.next(next_words, [&](int turn) SHARDINIT_INLINE_LAMBDA {
      constexpr int kJobs = Stages::kStages * kVectorsInStep;
      if constexpr (Stages::kStages == 1 && kJobs == Source::kTurns) {
        // A loop of one job would be unrolled too late for GCC to keep the stages in registers.
        stages.run(0, turn, words, c, out);
      } else {
        SHARDINIT_UNROLL
        for (int job = turn * kJobs / Source::kTurns; job < (turn + 1) * kJobs / Source::kTurns;
             ++job)
          stages.run(job / kVectorsInStep, job % kVectorsInStep, words, c, out);
      }
    });
    out.flush();
    std::swap(words, next_words);
  }
  transform_words<Tag, Output>(spec, words, out.next(kStep));
  return 0;
}
