// Single instructions. The toolkit's headers have them too, but take ten times as long to compile.

// __grid_constant__, with which the kernels take their geometry, came with Volta.
#if __CUDA_ARCH__ < 700
#error The elementwise engine needs compute capability 7.0 or later
#endif

#define INLINE __device__ __forceinline__

INLINE float float_from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE unsigned short half_from_float(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

INLINE unsigned short bfloat_from_float(float value) {
#if __CUDA_ARCH__ >= 800
  // The form for pairs runs on a faster unit than the form for one value.
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(value));
  return pair;
#else
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Within 2^-22: absolutely for x in (0.5, 2), relatively elsewhere.
template <bool subnormals> INLINE float approximate_log2(float x) {
  if constexpr (subnormals) asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  else asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulp. A subnormal result becomes zero.
INLINE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp. A subnormal counts as zero, as argument and as result.
INLINE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
