// The stored type of each dtype, the type it is computed in, and conversion between any two.

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <class To, class From> INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The NaN that the hardware's conversions to half precision give: every bit set but the sign.
template <class Float> INLINE Float not_a_number() {
  if constexpr (is_same<Float, float>) return bit_cast<float>(~0u >> 1);
  else return bit_cast<double>(~0ull >> 1);
}

struct Bool { unsigned char bits; };
struct Float16 { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
struct Float8E4M3 { unsigned char bits; };
struct Float8E5M2 { unsigned char bits; };

template <class Real> struct alignas(2 * sizeof(Real)) Complex {
  Real real, imag;

  Complex() = default;
  INLINE Complex(Real real, Real imag = 0) : real(real), imag(imag) {}

  friend INLINE bool operator==(Complex a, Complex b) { return a.real == b.real && a.imag == b.imag; }
  friend INLINE bool operator!=(Complex a, Complex b) { return !(a == b); }
  friend INLINE Complex operator-(Complex a) { return {-a.real, -a.imag}; }
  friend INLINE Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imag + b.imag}; }
  friend INLINE Complex operator-(Complex a, Complex b) { return {a.real - b.real, a.imag - b.imag}; }
  friend INLINE Complex operator*(Complex a, Complex b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
  // Smith's method: dividing through by b's larger part keeps |b|^2 from overflowing.
  friend INLINE Complex operator/(Complex a, Complex b) {
    if (b.real == 0 && b.imag == 0) return {a.real / fabs(b.real), a.imag / fabs(b.real)};
    if (fabs(b.real) < fabs(b.imag)) a = {a.imag, -a.real}, b = {b.imag, -b.real};
    const Real ratio = b.imag / b.real, scale = b.real + b.imag * ratio;
    return {(a.real + a.imag * ratio) / scale, (a.imag - a.real * ratio) / scale};
  }
};

template <class T> constexpr bool is_complex = false;
template <class Real> constexpr bool is_complex<Complex<Real>> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_half = is_same<T, Float16> || is_same<T, BFloat16>;
template <class T> constexpr bool is_narrow = is_half<T> || is_same<T, Float8E4M3> || is_same<T, Float8E5M2>;

template <class T> INLINE T conj(T x) {
  if constexpr (is_complex<T>) x.imag = -x.imag;
  return x;
}

// A stored value in the type that it is computed in. This is always exact.
template <class T> INLINE T widen(T x) { return x; }
INLINE bool widen(Bool x) { return x.bits != 0; }
INLINE float widen(Float16 x) { return float_from_half(x.bits); }
INLINE float widen(BFloat16 x) { return bit_cast<float>(unsigned(x.bits) << 16); }
INLINE float widen(Float8E5M2 x) { return float_from_half(x.bits << 8); }
INLINE float widen(Float8E4M3 x) {
  const unsigned magnitude = x.bits & 0x7F;
  const float value = float_from_half((x.bits & 0x80) << 8 | magnitude << 7) * 256.0f;
  return magnitude == 0x7F ? not_a_number<float>() : value;
}

template <class Stored> using Working = decltype(widen(Stored()));

// x cut to a float whose last bit is set if anything was lost ("rounding to odd"). Rounding that float to
// 22 bits or fewer gives the same as rounding x itself.
template <class T> INLINE float sticky_float(T x) {
  if constexpr (is_same<T, float> || sizeof(T) < 4) {
    return x;
  } else {
    float cut;
    if constexpr (is_same<T, double>) cut = __double2float_rz(x);
    else if constexpr (sizeof(T) == 4) cut = T(-1) < T(0) ? __int2float_rz(x) : __uint2float_rz(x);
    else cut = T(-1) < T(0) ? __ll2float_rz(x) : __ull2float_rz(x);
    return bit_cast<float>(bit_cast<unsigned>(cut) | (T(cut) != x));
  }
}

// The bits of the nearest float8, ties to even. `overflow` is the first value past the largest finite one.
template <int fraction_bits, int bias> INLINE unsigned char float8_bits(float x, float overflow) {
  const float size = fminf(fabsf(x), overflow);
  const float binade = fmaxf(bit_cast<float>(bit_cast<unsigned>(size) & 0x7F800000), 2.0f / (1 << bias));
  // Adding this, and taking it off again, leaves only the bits that float8 has in that binade.
  const float rounder = binade * (1 << (23 - fraction_bits));
  const float rounded = (size + rounder) - rounder;
  const unsigned rebiased = bit_cast<unsigned>(rounded * (0x1p-127f * (1 << bias)));
  return x != x ? 0x7F : (rebiased >> (23 - fraction_bits)) | (bit_cast<unsigned>(x) >> 24 & 0x80);
}

// Truncates, stops at the ends of Integer's range, and gives 0 for NaN.
template <class Integer, class Float> INLINE Integer saturate(Float x) {
  constexpr bool is_signed = Integer(-1) < Integer(0);
  constexpr Integer highest = ~0ull >> (64 - 8 * sizeof(Integer) + is_signed), lowest = ~highest;
  return x != x ? 0 : x <= Float(lowest) ? lowest : x >= Float(highest) ? highest : Integer(x);
}

// A working value as the stored type To, rounded once.
template <class To, class From> INLINE To convert(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_same<To, bool> || is_same<To, Bool>) return To{x != From(0)};
  else if constexpr (is_complex<To> && is_complex<From>) return To(x.real, x.imag);
  else if constexpr (is_complex<From>) return convert<To>(x.real);
  else if constexpr (is_same<To, Float16>) return {half_from_float(sticky_float(x))};
  else if constexpr (is_same<To, BFloat16>) return {bfloat_from_float(sticky_float(x))};
  else if constexpr (is_same<To, Float8E4M3>) return {float8_bits<3, 7>(sticky_float(x), 480.0f)};
  else if constexpr (is_same<To, Float8E5M2>) return {float8_bits<2, 15>(sticky_float(x), 65536.0f)};
  else if constexpr (is_float<From> && !is_float<To> && !is_complex<To>) return saturate<To>(x);
  else return To(x);
}

// x, with any NaN made `not_a_number`. The conversions to half precision and float8 do that by themselves.
template <class T> INLINE T with_plain_nan(T x) {
  if constexpr (is_complex<T>) return {with_plain_nan(x.real), with_plain_nan(x.imag)};
  else if constexpr (is_float<T>) return x != x ? not_a_number<T>() : x;
  else return x;
}
