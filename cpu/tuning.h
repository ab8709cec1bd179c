#pragma once

// The numbers that decide the CPU back end's speed and nothing else: any of them gives the same
// values. They were chosen on AMD's Zen 3 with AVX2, and Zen 4 with AVX2 and AVX-512. On Intel's
// Skylake only kPacksInStep was varied, with AVX2. Emerald Rapids decided the loops that overlap
// steps on AVX-512, and Zen 5 and Ice Lake the tables and Threefry's loops. Zen 5 alone decided
// when the normal looks for its tails. On NEON nothing was timed.

#include <cstdint>

namespace shardinit::cpu {

// The kernels.

/// Vectors go through each operation of a transform this many at a time. A polynomial is one chain
/// of dependent instructions: two chains leave the pipelines idle, and six spill AVX2's registers.
inline constexpr int kPack = 4;

/// A generator makes this many packs at a time, within kMaxStep. That is four chains of Philox
/// rounds. On AVX2 they spill, and are still a sixth faster than two unless another thread shares
/// the core; on Skylake two are up to a fifteenth faster. On AVX-512 eight are a fifth slower.
inline constexpr std::int64_t kPacksInStep = 4;

/// Threefry's state is two vectors, and six chains are the most that AVX2's registers hold.
inline constexpr std::int64_t kThreefryChains = 6;

/// AVX-512 holds a whole step. On Zen 5, whose integer operations take two cycles, that is a
/// seventh faster than six chains and two fifths faster than four.
inline constexpr std::int64_t kThreefryChainsOnAvx512 = 8;

/// The most words that a generator makes at a time. A run's edges cost a whole step each, and the
/// stores of a longer one come in bursts that stall.
inline constexpr std::int64_t kMaxStep = 128;

/// A shorter run of normals gains less from overlapping its steps than its first and last ones
/// lose.
inline constexpr std::int64_t kLeastOverlappedNormals = 1024;

/// A table of `threefry`'s values is made for a fill with so many elements for each entry.
inline constexpr std::int64_t kLeastUsesOfTableEntry = 3;

/// Far enough ahead to cover the latency of memory at the fastest kernel's pace.
inline constexpr std::int64_t kPrefetchBytes = 2048;

// The writer.

/// The most quads in a tile, and so the most elements where each may lie in a quad of its own. The
/// tile's words and list stay in a 32 KiB first-level cache.
inline constexpr std::int64_t kTile = 1024;

/// So many narrow rows repay the setup of listing the quads of several in each vector.
inline constexpr std::int64_t kLeastRowsListedTogether = 16;

/// From this length on, a run's two edges cost less than passing all of it through the tile.
inline constexpr std::int64_t kLongRun = 4096;

/// A transposed output is written in strips of so many columns: a cache line of words.
inline constexpr std::int64_t kStripWidth = 16;

/// A strip with fewer rows would leave its vectors part empty.
inline constexpr std::int64_t kLeastStripHeight = 64;

/// A permuted output whose indices are consecutive, as a channels-last convolution's, is drawn so
/// many bytes at a time and then put in place, if its runs have at most kWidestStagedRun elements.
inline constexpr std::int64_t kStageBytes = 16384;
inline constexpr std::int64_t kWidestStagedRun = 64;

/// Up to this many elements for each of many keys, a vector has a key in each lane.
inline constexpr std::int64_t kMostElementsAcrossKeys = 32;

/// A call's outputs this large will not be found in a cache again, so reading their lines first is
/// waste.
inline constexpr std::int64_t kLeastStreamingBytes = std::int64_t{32} << 20;

/// To stream, a run must reach a cache line, by an edge that a smaller output would not repay.
inline constexpr std::int64_t kLeastBytesInStreamingCopy = 16384;

// The threads.

/// A call is cut into this many tasks, to even out the threads, within the two limits below.
inline constexpr std::int64_t kTasksInFill = 64;

/// A smaller task is not worth handing out.
inline constexpr std::int64_t kLeastElementsInTask = 16384;

/// Several huge pages, so that two threads seldom fault on the same one.
inline constexpr std::int64_t kMostElementsInTask = std::int64_t{1} << 22;

/// Tasks are multiples of this, so that they meet on a step and a page.
inline constexpr std::int64_t kTaskGrain = 4096;

/// Waking a thread takes about as long as making this many elements.
inline constexpr std::int64_t kElementsWorthAThread = 32768;

}  // namespace shardinit::cpu
