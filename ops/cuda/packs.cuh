// What every kernel structure shares. A pack is the PACK elements of one operand that a thread handles at
// once: 16 bytes of the widest operand. The generated source defines PACK, INPUTS, OUTPUTS, RANK, THREADS,
// Stored<operand> and functor(). Operands are numbered with the inputs first.

constexpr int OPERANDS = INPUTS + OUTPUTS;

// body(Number<i>()) for each i in [first, end), so that a loop can run over operands of different types.
template <int first, int end, class Body> INLINE void for_each(Body body) {
  if constexpr (first < end) {
    body(Number<first>());
    for_each<first + 1, end>(body);
  }
}

// One Of<i> for each operand i in [first, end).
template <template <int> class Of, int first, int end> struct Each {
  Of<first> head;
  Each<Of, first + 1, end> rest;

  template <int i> INLINE auto& operator[](Number<i> number) {
    if constexpr (i == first) return head;
    else return rest[number];
  }
};
template <template <int> class Of, int end> struct Each<Of, end, end> {};

template <class T> struct Elements { T at[PACK]; };

// A pack as the type that one load or store moves. Held like this it takes the fewest registers, and a
// load need not have arrived until the pack is first used.
template <int bytes> struct WordOf;
template <> struct WordOf<1> { using type = unsigned char; };
template <> struct WordOf<2> { using type = unsigned short; };
template <> struct WordOf<4> { using type = unsigned; };
template <> struct WordOf<8> { using type = uint2; };
template <> struct WordOf<16> { using type = uint4; };
template <class T> using Packed = typename WordOf<sizeof(T) * PACK>::type;

template <int operand> using ElementsOf = Elements<Stored<operand>>;
template <int operand> using PackOf = Packed<Stored<operand>>;

template <class T> INLINE Packed<T> load_pack(const T* first) {
  return *reinterpret_cast<const Packed<T>*>(first);
}

template <class T> INLINE void store_pack(T* first, const Elements<T>& elements) {
  *reinterpret_cast<Packed<T>*>(first) = bit_cast<Packed<T>>(elements);
}

// Division by a number known on the host, as a multiplication. Exact for numerators below 2^31.
// The host fills in every struct as a row of 64-bit words, hence the alignment of narrower fields.
struct Divisor {
  alignas(8) unsigned multiplier;
  unsigned shift;

  INLINE unsigned divide(unsigned numerator) const {
    return static_cast<unsigned long long>(numerator) * multiplier >> shift;
  }
};
