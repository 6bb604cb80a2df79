// Stands in for instructions.cuh and for CUDA itself, so that the engine's kernels run on the host.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#define INLINE inline
#define __device__
#define __noinline__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __builtin_assume(...)
#define __shared__ static

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx;

template <class T> T min(T a, T b) { return a < b ? a : b; }

template <class T> T max(T a, T b) { return a < b ? b : a; }
static void prefetch(const void*) {}

static float float_from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

static unsigned short half_from_float(float x) {
  return x != x ? 0x7FFF : __builtin_bit_cast(unsigned short, _Float16(x));
}

static unsigned short bfloat_from_float(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static float flushed(float x, bool subnormals) { return subnormals || !(fabsf(x) < 0x1p-126f) ? x : x * 0; }

// These three err by about as much as the hardware may.
template <bool subnormals> float approximate_log2(float x) {
  const float exact = log2f(flushed(x, subnormals));
  return x == 1 ? 0 : x > 0.5f && x < 2 ? exact + 0x1p-22f : exact * (1 + 0x1p-22f);
}
static float approximate_exp2(float x) { return x == 0 ? 1 : flushed(exp2f(x) * (1 + 0x1p-23f), false); }
static float approximate_reciprocal(float x) { return flushed(1 / flushed(x, false) * (1 - 0x1p-24f), false); }

static float toward_zero(long double x) {
  const float nearest = x;
  return fabsl(nearest) > fabsl(x) ? nextafterf(nearest, 0) : nearest;
}
#define __double2float_rz toward_zero
#define __int2float_rz toward_zero
#define __uint2float_rz toward_zero
#define __ll2float_rz toward_zero
#define __ull2float_rz toward_zero

// Each thread of a block is a fiber. They take turns, and each runs as far as its next barrier.
static ucontext_t scheduler, fibers[1024];
static unsigned block_size, events;
static bool finished[1024];
static void (*thread_body)();

struct Barrier {
  unsigned arrived, round;

  void wait(unsigned threads) {
    const unsigned mine = round;
    ++events;
    if (++arrived == threads) arrived = 0, ++round;
    while (round == mine) swapcontext(&fibers[threadIdx.x], &scheduler);
  }
};
static Barrier block_barrier, warp_barriers[32];

static void __syncthreads() { block_barrier.wait(block_size); }

static void __syncwarp() {}

template <class T> T __shfl_down_sync(unsigned, T value, unsigned distance) {
  static T offered[1024];
  const unsigned self = threadIdx.x;
  offered[self] = value;
  warp_barriers[self / 32].wait(32);
  if (self % 32 + distance < 32) value = offered[self + distance];
  warp_barriers[self / 32].wait(32);
  return value;
}

// False if some threads wait at a barrier that others never reach.
static bool run_block(unsigned threads, bool has_barriers) {
  static char stacks[1024][1 << 15];
  block_size = threads;
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
    if (!has_barriers) {
      thread_body();
      continue;
    }
    ucontext_t& fiber = fibers[threadIdx.x];
    getcontext(&fiber);
    fiber.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    fiber.uc_link = &scheduler;
    finished[threadIdx.x] = false;
    makecontext(&fiber, [] { thread_body(), finished[threadIdx.x] = true, ++events; }, 0);
  }
  for (unsigned running = threads * has_barriers; running;) {
    events = 0;
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      if (finished[threadIdx.x]) continue;
      swapcontext(&scheduler, &fibers[threadIdx.x]);
      running -= finished[threadIdx.x];
    }
    if (!events) return false;
  }
  return true;
}
