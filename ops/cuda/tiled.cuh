// The kernel for everything that flat.cuh cannot do well: sums over broadcast axes (if SUMS), transposed
// inputs, strided outputs and offsets past 31 bits. tiled.py plans it.
//
// Sums are added in a fixed order, with no atomics: over steps in registers, and over a tile in shared
// memory. What is left to add across blocks goes to a further launch.

// All uses of one type take turns with the same memory.
template <class T, int count> INLINE T* shared() {
  alignas(16) __shared__ T memory[count];
  return memory;
}

// An input's share of one step. Single elements stay apart, since packing them would wait for their loads.
template <int i> struct Loaded {
  PackOf<i> pack;
  ElementsOf<i> single;
  int offsets[PACK];

  // The divisions would cost more than all the rest of a step.
  INLINE void locate(const Geometry& geometry, const Thread& thread) {
    if (is<i>(geometry, WHOLE | REPEATED | TURNED)) return;
#pragma unroll
    for (int k = 0; k < PACK; ++k) offsets[k] = offset<i>(geometry, max(thread.first + k, 0));
  }

  // A masked pack is still read at once, if it lies `inside` its array.
  INLINE void load(const Geometry& geometry, const Thread& thread, Step step, bool inside) {
    const bool whole = is<i>(geometry, WHOLE), repeated = is<i>(geometry, REPEATED);
    const auto place = [&](int k) { return whole ? thread.at<i>(0) + k : thread.at<i>(repeated ? 0 : offsets[k]); };
    if (repeated) {
      single.at[0] = *place(0);
    } else if (whole && (inside || step.mask == FULL)) {
      pack = load_pack(place(0));
    } else {
      single = {};
      gather(step.mask, place);
      if (whole) pack = bit_cast<PackOf<i>>(single);
    }
    prefetch_next(geometry, step, place(0));
  }

  template <class Place> INLINE void gather(unsigned mask, Place place) {
#pragma unroll
    for (int k = 0; k < PACK; ++k) if (mask >> k & 1) single.at[k] = *place(k);
  }

  // This hides as much of the memory's latency as loading a step ahead would, and takes no registers.
  // Where many blocks read the same elements, they would queue at one slice of the cache.
  INLINE static void prefetch_next(const Geometry& geometry, Step step, const void* place) {
    if (!is<i>(geometry, STREAMED) || step.is_last) return;
    prefetch(static_cast<const char*>(place) + geometry.operand[i].walk.step);
  }

  // body(k, row, position) for what a thread moves of a turned input: a pack of rows, or single elements.
  template <class Body>
  INLINE static void for_each_across(const Geometry& geometry, const Thread& thread, Step step, Body body) {
    const int number = threadIdx.x * (is<i>(geometry, WHOLE) ? PACK : 1);
    const int position = geometry.by_rows.divide(number), row = number - position * geometry.rows;
    const int length = thread.row < geometry.rows ? step.extent.length_of(row) : 0;
#pragma unroll
    for (int k = 0; k < PACK; ++k) {
      if (k > 0 && is<i>(geometry, WHOLE)) return;
      if (position + k * geometry.lanes < length) body(k, row, position + k * geometry.lanes);
    }
  }

  INLINE void load_across(const Geometry& geometry, const Thread& thread, Step step) {
    const auto& operand = geometry.operand[i];
    int ahead = 0;
    for_each_across(geometry, thread, step, [&](int k, int row, int position) {
      const int bytes = row * int(operand.walk.row) + position * operand.stride;
      if (is<i>(geometry, WHOLE)) pack = load_pack(thread.at<i>(bytes));
      else single.at[k] = *thread.at<i>(bytes);
      // Neighbouring rows share their sectors, so each fetches for another position.
      if (k == row % PACK) ahead = bytes;
    });
    prefetch_next(geometry, step, thread.at<i>(ahead));
  }

  // Leaves each thread the elements of its own pack. All threads of the block come here.
  INLINE void turn(const Geometry& geometry, const Thread& thread, Step step, unsigned mask) {
    PackOf<i>* memory = shared<PackOf<i>, 2 * THREADS>();
    // A spare pack after each pack of positions spreads the readers over the banks.
    const auto place = [&](int row, unsigned position) {
      return reinterpret_cast<Stored<i>*>(memory) + position * geometry.rows + position / PACK * PACK + row;
    };
    __syncthreads();
    for_each_across(geometry, thread, step, [&](int k, int row, int position) {
      if (is<i>(geometry, WHOLE)) *reinterpret_cast<PackOf<i>*>(place(row, position)) = pack;
      else *place(row, position) = single.at[k];
    });
    __syncthreads();
    if (step.mask) gather(mask, [&](int k) { return place(thread.row, thread.first + k); });
  }

  INLINE Stored<i> element(const Geometry& geometry, int k) const {
    if (is<i>(geometry, WHOLE) && !is<i>(geometry, TURNED)) return bit_cast<ElementsOf<i>>(pack).at[k];
    return is<i>(geometry, REPEATED) ? single.at[0] : single.at[k];
  }
};

// What an output is kept as until it is stored.
template <bool summing, class T> struct Kept { using type = T; };
template <class T> struct Kept<true, T> { using type = Working<T>; };
template <int i> using Term = typename Kept<SUMS, Stored<i>>::type;
template <int i> using Terms = Elements<Term<i>>;

template <int i>
INLINE void store(const Terms<i>& terms, const Geometry& geometry, const Thread& thread, unsigned mask) {
  ElementsOf<i> elements;
#pragma unroll
  for (int k = 0; k < PACK; ++k) elements.at[k] = convert<Stored<i>>(terms.at[k]);
  const bool whole = is<i>(geometry, WHOLE);
  if (whole && mask == FULL) return store_pack(thread.at<i>(0), elements);
#pragma unroll
  for (int k = 0; k < PACK; ++k) {
    Stored<i>* place = whole ? thread.at<i>(0) + k : thread.at<i>(offset<i>(geometry, thread.first + k));
    if (mask >> k & 1) *place = elements.at[k];
  }
}

template <class T> INLINE T shuffle_down(T value, int distance) {
  if constexpr (is_complex<T>) return {shuffle_down(value.real, distance), shuffle_down(value.imag, distance)};
  else return __shfl_down_sync(~0u, value, distance);
}

// The block's terms in the order of its threads: a pack for each, or if `folds` the sum of that pack.
template <class T> INLINE const T* share(const Elements<T>& terms, bool folds) {
  T* memory = shared<T, THREADS * PACK>();
  T folded = terms.at[0];
#pragma unroll
  for (int k = 1; k < PACK; ++k) folded = folded + terms.at[k];
  __syncthreads();
  if (folds) memory[threadIdx.x] = folded;
  else reinterpret_cast<Elements<T>*>(memory)[threadIdx.x] = terms;
  __syncthreads();
  return memory;
}

// Adds up the tile's terms of output i, and stores the sums. All threads of the block come here.
template <int i>
INLINE void sum_and_store(const Terms<i>& terms, const Geometry& geometry, const Thread& thread, Extent extent) {
  const bool folds = is<i>(geometry, REPEATED), stretches = SPECIALISED && is<i>(geometry, STRETCHES);
  Sum sum = geometry.sum[i - INPUTS];
  // The geometry says no other, but constants save many instructions where sums are short.
  if (stretches) sum.by_sums_in_row = sum.by_period = {}, sum.rows = sum.outer.count = sum.inner.stride = 1;
  if (folds) sum.outer.count = sum.inner.stride = 1;
  const int sharers = 1 << sum.log_sharers, sharer = threadIdx.x & sharers - 1, stride = sum.inner.stride;
  const Term<i>* all = share(terms, folds);
#pragma unroll 1
  for (int worker = threadIdx.x; (worker & ~31) < sum.sums << sum.log_sharers; worker += geometry.threads) {
    const int number = worker >> sum.log_sharers, row = folds ? number : sum.by_sums_in_row.divide(number);
    const int in_row = number - row * sum.sums_in_row;
    const int position = folds ? 0 : in_row * sum.stride + sum.by_period.divide(in_row) * sum.jump;
    const bool exists = number < sum.sums && position < extent.length_of(row);
    Term<i> total = 0;
#pragma unroll 1
    for (int r = 0; r < sum.rows && exists; ++r) {
      const int pack = (row + r) * geometry.lanes;
      const Term<i>* first = all + (folds ? pack : pack * PACK + thread.shift_of(geometry, row + r) + position);
#pragma unroll 1
      for (int outer = 0; outer < sum.outer.count; ++outer, first += sum.outer.stride) {
#pragma unroll 1
        for (int k = sharer * stride; k < sum.inner.count * stride; k += sharers * stride) total = total + first[k];
      }
    }
#pragma unroll 1
    for (int distance = sharers / 2; distance > 0; distance /= 2) total = total + shuffle_down(total, distance);
    if (!exists || sharer) continue;
    const int along = folds ? 0 : stretches ? number * geometry.operand[i].jump[0] : offset<i>(geometry, position);
    char* place = thread.address[i] + unsigned(row) * geometry.operand[i].walk.row + along;
    if (is<i>(geometry, PARTIAL)) *reinterpret_cast<Term<i>*>(place) = total;
    else *reinterpret_cast<Stored<i>*>(place) = convert<Stored<i>>(total);
  }
}

using Inputs = Each<Loaded, 0, INPUTS>;
using Outputs = Each<Terms, INPUTS, OPERANDS>;

// The functor only ever sees elements that exist.
INLINE void compute(Inputs& inputs, Outputs& outputs, const Geometry& geometry, unsigned mask) {
#pragma unroll
  for (int k = 0; k < PACK; ++k) {
    if (!(mask >> k & 1)) continue;
    functor([&](auto i) { return inputs[i].element(geometry, k); },
            [&](auto i, auto value) {
              auto term = convert<Term<i.value>>(value);
              if constexpr (SUMS) if (is<i.value>(geometry, SUMMED)) term = outputs[i].at[k] + term;
              outputs[i].at[k] = term;
            });
  }
}

// Unless RAGGED, each pack exists in whole or not at all, which halves the instructions.
template <bool RAGGED> INLINE void run_steps(char* const* data, const Geometry& geometry, Thread& thread) {
  const auto step_of = [&](Extent extent, bool is_last) {
    return Step{extent, extent.mask(thread.row, thread.first), is_last};
  };
  const Step usual = step_of(thread.usual, false), last = step_of(thread.last, true);
  const bool inside = !RAGGED || thread.stays_inside(data, geometry);
  Inputs inputs = {};
  Outputs outputs = {};
  const auto existing = [](Step step) { return Step{step.extent, RAGGED ? step.mask : FULL, step.is_last}; };
  const auto load = [&](Step step, bool still) {
    if (step.mask) for_each<0, INPUTS>([&](auto i) {
      if (is<i.value>(geometry, TURNED) || is<i.value>(geometry, STILL) != still) return;
      inputs[i].load(geometry, thread, existing(step), inside);
    });
  };
  const auto finish_sums = [&](Step step, bool still) {
    if constexpr (SUMS) for_each<INPUTS, OPERANDS>([&](auto i) {
      if (!is<i.value>(geometry, SUMMED) || is<i.value>(geometry, STILL) != still) return;
      sum_and_store<i.value>(outputs[i], geometry, thread, step.extent);
      outputs[i] = {};
    });
  };
  for_each<0, INPUTS>([&](auto i) { inputs[i].locate(geometry, thread); });
  // What stays still is loaded once, and summed once.
  load(usual, true);
#pragma unroll 1
  for (int left = thread.steps; left > 0; --left, thread.advance(geometry)) {
    const Step step = left > 1 ? usual : last;
    for_each<0, INPUTS>([&](auto i) {
      if (is<i.value>(geometry, TURNED)) inputs[i].load_across(geometry, thread, step);
    });
    load(step, false);
    for_each<0, INPUTS>([&](auto i) {
      if (is<i.value>(geometry, TURNED)) inputs[i].turn(geometry, thread, step, existing(step).mask);
    });
    if (step.mask) {
      compute(inputs, outputs, geometry, existing(step).mask);
      for_each<INPUTS, OPERANDS>([&](auto i) {
        if (is<i.value>(geometry, SUMMED | UNWANTED)) return;
        store<i.value>(outputs[i], geometry, thread, existing(step).mask);
      });
    }
    finish_sums(step, false);
  }
  finish_sums(usual, true);
}

INLINE void run(char* const* data, const Geometry& geometry) {
  Thread thread(data, geometry);
  if constexpr (SPECIALISED) if (!thread.is_ragged(geometry)) return run_steps<false>(data, geometry, thread);
  run_steps<true>(data, geometry, thread);
}
