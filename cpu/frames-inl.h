// Moves a loop's frame down the stack, to where its arrays do not clash with its streaming stores.
// Part of vector_kernels.cc.
//
// On an Intel core, a load waits for a streaming store just before it whose address is the same
// modulo 4 KiB. An overlapped loop reads its arrays at the pace of its stores, so at one position
// of the stack in eight, every load of some steps waits, which costs a fifth of the speed. Arrays
// at a variable place within the frame would cost a twentieth at every position.

/// Whether a loop may return at once, and ask for another place for its frame.
enum class Frame : bool { kStays, kMayMove };

/// By how many bytes the frame of these arrays, each of a step's words or floats, should go down.
SHARDINIT_PORTABLE std::size_t wanted_descent(Frame frame, const void* arrays, const void* output) {
  // A load then comes just before the store that it could clash with.
  constexpr std::uintptr_t kAhead = 2 * kCacheLine;
  if (frame == Frame::kStays) return 0;
  return (reinterpret_cast<std::uintptr_t>(arrays) - reinterpret_cast<std::uintptr_t>(output) -
          kAhead) %
         (kStep * sizeof(float));
}

/// `kLoop` is not inlined. It returns its `wanted_descent`, and does its work if that is 0.
template <auto kLoop, class Start>
void in_placed_frame(const KernelSpec& spec, Key key, Start start, Destination destination) {
  Frame frame = destination.streaming ? Frame::kMayMove : Frame::kStays;
  while (const std::size_t descent = kLoop(spec, key, start, destination, frame)) {
    asm volatile("" : : "r"(__builtin_alloca(descent)));
    frame = Frame::kStays;
  }
}
