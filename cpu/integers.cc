#include "cpu/integers.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <tuple>

#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/team.h"
#include "cpu/with_instructions.h"
#include "shardinit/cpu.h"

namespace shardinit::cpu {
namespace {

/// The words that are drawn at a time, which stay in the first-level cache.
constexpr std::int64_t kWordsAtATime = 4096;

/// Two huge pages of int64, so that threads seldom fault on the same one.
constexpr std::int64_t kIntegersInTask = std::int64_t{1} << 19;

/// `out` may be the words themselves.
template <class Element>
void convert(std::span<const std::uint32_t> words, std::uint32_t count, Element low, Element* out,
             InstructionSet set) {
  const auto all = [=]() __attribute__((always_inline)) {
    for (std::size_t i = 0; i < words.size(); ++i)
      out[i] = static_cast<Element>(low + (std::uint64_t{words[i]} * count >> 32));
  };
  with_instructions(set, all);
}

template <class Element>
void fill_on_this_thread(std::span<Element> out, Integers integers, std::int64_t first,
                         InstructionSet set) {
  alignas(kCacheLine) std::array<std::uint32_t, kWordsAtATime> buffer;
  for (std::int64_t done = 0; done < std::ssize(out); done += kWordsAtATime) {
    const std::int64_t size = std::min(kWordsAtATime, std::ssize(out) - done);
    const std::span words(buffer.data(), static_cast<std::size_t>(size));
    fill(view(words), integers.key, Bits{}, Shard::flat({INT64_MAX}, first + done, size),
         {Algorithm::kPhilox, 1});
    convert(words, integers.count, static_cast<Element>(integers.low), out.data() + done, set);
  }
}

}  // namespace

void words_to_integers(std::span<std::uint32_t> words, std::uint32_t count, std::uint32_t low,
                       InstructionSet set) {
  convert(words, count, low, words.data(), set);
}

template <class Element>
void fill_integers(std::span<Element> out, Integers integers, std::int64_t first) {
  const std::int64_t size = std::ssize(out);
  std::ignore = Shard::flat({INT64_MAX}, first, size);  // The threads must not throw.
  const InstructionSet set = chosen_instruction_set();
  advise_huge_pages(reinterpret_cast<std::uintptr_t>(out.data()),
                    static_cast<std::int64_t>(out.size_bytes()));
  std::atomic<std::int64_t> next = 0;
  run_in_team(team_size(size / kIntegersInTask, 0), [&] {
    for (std::int64_t start = 0; (start = next.fetch_add(kIntegersInTask)) < size;) {
      const auto length = static_cast<std::size_t>(std::min(kIntegersInTask, size - start));
      fill_on_this_thread(std::span(out.data() + start, length), integers, first + start, set);
    }
  });
}

template void fill_integers(std::span<std::uint8_t>, Integers, std::int64_t);
template void fill_integers(std::span<std::uint16_t>, Integers, std::int64_t);
template void fill_integers(std::span<std::uint32_t>, Integers, std::int64_t);
template void fill_integers(std::span<std::uint64_t>, Integers, std::int64_t);

}  // namespace shardinit::cpu
