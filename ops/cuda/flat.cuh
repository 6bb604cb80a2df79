// The kernel for outputs that are dense and aligned: threads take consecutive packs of the outputs.
// If STRIDED, inputs may have any strides, and positions and offsets must fit 31 bits. flat.py plans it.

enum Access { WHOLE, REPEATED, GATHERED };

// Where an input keeps the element for each position in the outputs:
// position * stride + the sum of (position / divisor) * jump, one term for each break in its strides.
struct Indexer {
  alignas(8) unsigned access, stride, terms;
  struct { Divisor divisor; alignas(8) unsigned jump; } term[RANK];

  // The offsets of `count` consecutive positions. Partial sums may wrap around; the totals do not.
  template <int count> INLINE void locate(unsigned first, int (&offsets)[count]) const {
#pragma unroll
    for (int k = 0; k < count; ++k) offsets[k] = (first + k) * stride;
#pragma unroll 1
    for (int t = 0; t < terms; ++t) {
#pragma unroll
      for (int k = 0; k < count; ++k) offsets[k] += term[t].divisor.divide(first + k) * term[t].jump;
    }
  }
};

struct Geometry {
  long long size, full_blocks;
  Indexer input[STRIDED ? INPUTS : 1];
};

template <int i> INLINE const Stored<i>* source(char* const* data, const Geometry& geometry, long long position) {
  const Stored<i>* start = reinterpret_cast<const Stored<i>*>(data[i]);
  if constexpr (!STRIDED) return start + position;
  int offset[1];
  geometry.input[i].locate(position, offset);
  return start + offset[0];
}

template <int i> INLINE PackOf<i> gather(char* const* data, const Geometry& geometry, unsigned position) {
  int offsets[PACK];
  geometry.input[i].locate(position, offsets);
  ElementsOf<i> elements;
#pragma unroll
  for (int k = 0; k < PACK; ++k) elements.at[k] = reinterpret_cast<const Stored<i>*>(data[i])[offsets[k]];
  return bit_cast<PackOf<i>>(elements);
}

template <class T> INLINE Packed<T> repeat(T element) {
  Elements<T> elements;
#pragma unroll
  for (int k = 0; k < PACK; ++k) elements.at[k] = element;
  return bit_cast<Packed<T>>(elements);
}

INLINE void run_packs(char* const* data, const Geometry& geometry, long long first) {
  constexpr int APART = THREADS * PACK;
  Each<PackOf, 0, INPUTS> packs[UNROLL];
  // Whole packs are asked for first, since the other two kinds of access wait for their loads.
  for_each<0, INPUTS>([&](auto i) {
    if (STRIDED && geometry.input[i.value].access != WHOLE) return;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) packs[u][i] = load_pack(source<i.value>(data, geometry, first + u * APART));
  });
  for_each<0, STRIDED ? INPUTS : 0>([&](auto i) {
    if (geometry.input[i.value].access == REPEATED) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) packs[u][i] = repeat(*source<i.value>(data, geometry, first + u * APART));
    } else if (geometry.input[i.value].access == GATHERED) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) packs[u][i] = gather<i.value>(data, geometry, first + u * APART);
    }
  });
  // Before a long functor the assembler would put off the later loads, to save registers.
  __syncwarp();
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    Each<ElementsOf, INPUTS, OPERANDS> results;
#pragma unroll
    for (int k = 0; k < PACK; ++k) {
      functor([&](auto i) { return bit_cast<ElementsOf<i.value>>(packs[u][i]).at[k]; },
              [&](auto i, auto value) { results[i].at[k] = convert<Stored<i.value>>(value); });
    }
    for_each<INPUTS, OPERANDS>([&](auto i) {
      if (data[i.value]) store_pack(reinterpret_cast<Stored<i.value>*>(data[i.value]) + first + u * APART, results[i]);
    });
  }
}

INLINE void run_element(char* const* data, const Geometry& geometry, long long position) {
  functor([&](auto i) { return *source<i.value>(data, geometry, position); },
          [&](auto i, auto value) {
            using Out = Stored<i.value>;
            if (data[i.value]) reinterpret_cast<Out*>(data[i.value])[position] = convert<Out>(value);
          });
}

// What does not fill a block goes to extra blocks, an element to a thread, so that packs need no bounds.
INLINE void run(char* const* data, const Geometry& geometry) {
  constexpr long long BLOCK = THREADS * PACK * UNROLL;
  const unsigned full_blocks = geometry.full_blocks;
  if (blockIdx.x < full_blocks) return run_packs(data, geometry, blockIdx.x * BLOCK + threadIdx.x * PACK);
  const long long position = full_blocks * BLOCK + (blockIdx.x - full_blocks) * THREADS + threadIdx.x;
  if (position < geometry.size) run_element(data, geometry, position);
}
