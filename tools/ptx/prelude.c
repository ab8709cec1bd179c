// What translated PTX stands on: registers, the grid, and the instructions that C lacks.
// None of it is shared with the library, so that it is an independent reference.

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;

// The host is little-endian, so a narrow member is the low bits of a wide one.
typedef union {
  uint64_t u64, b64;
  uint32_t u32, b32;
  uint16_t u16, b16;
  uint8_t u8, b8;
  int64_t s64;
  int32_t s32;
  int16_t s16;
  int8_t s8;
  float f32;
  double f64;
  uint32_t pred;
} Register;

// device.cc has the same layout.
typedef struct {
  void (*thread)(Register argument);
  u32 argument_bytes;
  u32 most_threads;
} Kernel;

static Register _tid_x, _tid_y, _tid_z, _ntid_x, _ntid_y, _ntid_z;
static Register _ctaid_x, _ctaid_y, _ctaid_z, _nctaid_x, _nctaid_y, _nctaid_z;
static u64 (*checked)(u64 address, u64 bytes);
static u32 error_phase;

static u8 shared_memory[2048];
static int stops_at_barrier, has_met_barrier;

// An access that is misaligned or out of bounds is left for `checked` to report.
static u64 in_shared(u32 offset, u32 bytes) {
  const int is_valid = offset % bytes == 0 && offset <= sizeof shared_memory - bytes;
  return is_valid ? (u64)(shared_memory + offset) : checked(offset, bytes);
}

static void set_extents(Register* x, Register* y, Register* z, const u32* extents) {
  x->u32 = extents[0];
  y->u32 = extents[1];
  z->u32 = extents[2];
}

#define EACH(id, count) for (id.u32 = 0; id.u32 < count.u32; ++id.u32)

// Runs the threads one after another. If a kernel has a barrier, a block's threads all run up to it,
// and then run again from the start. That serves one barrier, before any store to global memory.
void run_grid(const Kernel* kernel, const void* argument, const u32* grid, const u32* block,
              u64 (*check_access)(u64, u64), u32 phase) {
  const Register address = {(u64)argument};
  checked = check_access;
  error_phase = phase;
  set_extents(&_nctaid_x, &_nctaid_y, &_nctaid_z, grid);
  set_extents(&_ntid_x, &_ntid_y, &_ntid_z, block);
  EACH(_ctaid_z, _nctaid_z) EACH(_ctaid_y, _nctaid_y) EACH(_ctaid_x, _nctaid_x) {
    memset(shared_memory, 0xff, sizeof shared_memory);
    has_met_barrier = 0;
    for (stops_at_barrier = 1; stops_at_barrier >= !has_met_barrier; --stops_at_barrier) {
      EACH(_tid_z, _ntid_z) EACH(_tid_y, _ntid_y) EACH(_tid_x, _ntid_x) kernel->thread(address);
    }
  }
}

static u64 field(u32 position, u32 length) {
  return position < 64 ? (length < 64 ? (1ull << length) - 1 : ~0ull) << position : 0;
}

static u64 insert(u64 bits, u64 into, u32 position, u32 length) {
  const u64 mask = field(position, length);
  return (into & ~mask) | (bits << position & mask);
}

static u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

// Each four bits of the selector pick a byte, or with their top bit its sign.
static u32 permute(u64 bytes, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u32 byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

static f32 as_float(u32 bits) { return *(f32*)&bits; }

static u32 as_bits(f32 x) { return *(u32*)&x; }

// On a GPU -0 is less than +0.
static f32 minimum(f32 a, f32 b) {
  return a == b ? as_float(as_bits(a) | as_bits(b)) : fminf(a, b);
}

static f32 maximum(f32 a, f32 b) {
  return a == b ? as_float(as_bits(a) & as_bits(b)) : fmaxf(a, b);
}

static int is_finite(f32 x) { return (as_bits(x) & 0x7f800000) != 0x7f800000; }

static f32 flush(f32 x) { return as_bits(x) & 0x7f800000 ? x : as_float(as_bits(x) & 0x80000000); }

// An approximate result is off by -1, 0 or +1 ulp. Over the three phases an operand meets all three.
static f32 perturb(f32 rounded, u32 operand) {
  if (rounded == 0 || !is_finite(rounded)) return rounded;
  return as_float(as_bits(rounded) + (operand % 3 + error_phase) % 3 - 1);
}

// A 16-bit float.
typedef struct {
  int fraction_bits;
  int least_exponent;
  u32 infinity;
} Format;

static const Format bfloat16 = {7, -126, 0x7f80};
static const Format float16 = {10, -14, 0x7c00};

enum Rounding { rn, rz };

static u32 narrow(f32 x, const Format* format, enum Rounding rounding) {
  const u32 sign = as_bits(x) >> 31 << 15;
  if (!is_finite(x)) return x != x ? 0x7fff : sign | format->infinity;
  int exponent = (int)(as_bits(x) >> 23 & 0xff) - 127;
  if (exponent < format->least_exponent) exponent = format->least_exponent;
  const f64 ulps = ldexp(fabs(x), format->fraction_bits - exponent);
  const u32 rounded = rounding == rn ? rint(ulps) : trunc(ulps);
  // The leading bit carries into the exponent's field.
  const u32 magnitude = ((exponent - format->least_exponent) << format->fraction_bits) + rounded;
  const u32 largest = rounding == rn ? format->infinity : format->infinity - 1;
  return sign | (magnitude < largest ? magnitude : largest);
}

static u32 narrow_pair(f32 high, f32 low, const Format* format, enum Rounding rounding) {
  return narrow(high, format, rounding) << 16 | narrow(low, format, rounding);
}

static f32 widen(u16 half, const Format* format) {
  const u32 magnitude = half & 0x7fff;
  if (magnitude > format->infinity) return as_float(0x7fffffff);
  const int biased = magnitude >> format->fraction_bits;
  const int steps = biased > 0 ? biased - 1 : 0;
  const f32 value = ldexp(magnitude - (steps << format->fraction_bits),
                          format->least_exponent + steps - format->fraction_bits);
  return as_float((magnitude == format->infinity ? 0x7f800000 : as_bits(value)) |
                  (u32)(half >> 15) << 31);
}

static u32 on_halves(f32 (*operation)(f32, f32), u32 a, u32 b, const Format* format) {
  const f32 high = operation(widen(a >> 16, format), widen(b >> 16, format));
  return narrow_pair(high, operation(widen(a, format), widen(b, format)), format, rn);
}
