// The kernel for everything that flat.cuh cannot do: sums over broadcast axes (if SUMS), transposed
// inputs, strided outputs and offsets past 31 bits. tiled.py plans it.
//
// A block takes a tile of up to three axes. Its threads form `rows` rows of `lanes` lanes, a row within one
// warp, and all of them take `steps` steps. Packs and lanes lie along the innermost axis; rows and steps lie
// along any. Sums are added in a fixed order, with no atomics: over steps in registers, over lanes by
// shuffles, over rows in shared memory. What is left to add across blocks goes to a further launch.

enum Flags { WHOLE = 1, OVER_LANES = 2, OVER_ROWS = 4, OVER_STEPS = 8, PARTIAL = 16 };

// How far an address (in bytes) or a coordinate moves with each index.
struct Walk { long long element, lane, row, step, block[RANK]; };

struct Geometry {
  alignas(8) int lanes, rows, steps, rows_per_warp, grid_rank, elements_per_step;
  Divisor by_lanes, by_spacing;
  struct { alignas(8) unsigned blocks; Divisor divisor; } grid[RANK];
  struct { long long size; Walk walk; } axis[3];  // Tiles overhang these; the first is the innermost.
  struct { alignas(8) int flags; Walk walk; } operand[OPERANDS];
};

struct Thread {
  int lane, row;
  char* address[OPERANDS];
  int left[3];  // How many elements each axis has for this thread, from its coordinate on.

  INLINE Thread(char* const* data, const Geometry& geometry) {
    const unsigned in_warp = threadIdx.x % 32, row_in_warp = geometry.by_lanes.divide(in_warp);
    lane = in_warp - row_in_warp * geometry.lanes;
    row = row_in_warp < geometry.rows_per_warp ? threadIdx.x / 32 * geometry.rows_per_warp + row_in_warp : THREADS;

    long long offset[OPERANDS] = {}, coordinate[3] = {};
    unsigned rest = blockIdx.x;
#pragma unroll 1
    for (int d = 0; d < geometry.grid_rank; ++d) {
      const unsigned outer = geometry.grid[d].divisor.divide(rest);
      const unsigned block = rest - outer * geometry.grid[d].blocks;
      rest = outer;
#pragma unroll
      for (int i = 0; i < OPERANDS; ++i) offset[i] += block * geometry.operand[i].walk.block[d];
#pragma unroll
      for (int a = 0; a < 3; ++a) coordinate[a] += block * geometry.axis[a].walk.block[d];
    }
#pragma unroll
    for (int i = 0; i < OPERANDS; ++i) {
      const Walk& walk = geometry.operand[i].walk;
      address[i] = data[i] + offset[i] + unsigned(lane) * walk.lane + unsigned(row) * walk.row;
    }
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const Walk& walk = geometry.axis[a].walk;
      const int in_block = min(geometry.axis[a].size - coordinate[a], 1ll << 30);
      left[a] = row < geometry.rows ? in_block - lane * int(walk.lane) - row * int(walk.row) : 0;
    }
    left[0] = left[0] > 0 ? geometry.by_spacing.divide(left[0] - 1) + 1 : 0;
  }

  // The elements of this thread's pack that exist are the first `room`.
  INLINE int room() const { return left[1] > 0 && left[2] > 0 ? left[0] : 0; }

  INLINE void advance(const Geometry& geometry) {
#pragma unroll
    for (int i = 0; i < OPERANDS; ++i) address[i] += geometry.operand[i].walk.step;
    left[0] -= geometry.elements_per_step;
#pragma unroll
    for (int a = 1; a < 3; ++a) left[a] -= int(geometry.axis[a].walk.step);
  }
};

// A missing element is a copy of the last one, so that the functor only ever sees the caller's data.
template <int i> INLINE PackOf<i> gather(const Geometry& geometry, const Thread& thread, int room) {
  ElementsOf<i> elements;
#pragma unroll
  for (int k = 0; k < PACK; ++k) {
    const char* address = thread.address[i] + unsigned(min(k, room - 1)) * geometry.operand[i].walk.element;
    elements.at[k] = *reinterpret_cast<const Stored<i>*>(address);
  }
  return bit_cast<PackOf<i>>(elements);
}

// A branch waits for the elements that it loads, so both ways start as many loads as they can before one.
INLINE InputPacks load(const Geometry& geometry, const Thread& thread, int room) {
  InputPacks packs = {};
  if (room < PACK || int(geometry.axis[0].walk.element) > 1) {
    for_each<0, INPUTS>([&](auto i) { packs[i] = gather<i.value>(geometry, thread, room); });
    return packs;
  }
  const auto first = [&](auto i) { return reinterpret_cast<const Stored<i.value>*>(thread.address[i.value]); };
  for_each<0, INPUTS>([&](auto i) {
    if (geometry.operand[i.value].flags & WHOLE) packs[i] = load_pack(first(i));
  });
  for_each<0, INPUTS>([&](auto i) {
    if (geometry.operand[i.value].flags & WHOLE) return;
    const bool repeated = geometry.operand[i.value].walk.element == 0;
    packs[i] = repeated ? repeat(*first(i)) : gather<i.value>(geometry, thread, PACK);
  });
  return packs;
}

template <class Out, class T>
INLINE void scatter(const Elements<T>& values, const Geometry& geometry, int operand, char* address, int room) {
#pragma unroll
  for (int k = 0; k < PACK; ++k) {
    if (k < room) *reinterpret_cast<Out*>(address) = convert<Out>(values.at[k]);
    address += geometry.operand[operand].walk.element;
  }
}

template <int i, class T> INLINE void store(const Elements<T>& values, const Geometry& geometry, char* address, int room) {
  using Out = Stored<i>;
  Elements<Out> elements;
#pragma unroll
  for (int k = 0; k < PACK; ++k) elements.at[k] = convert<Out>(values.at[k]);
  if ((geometry.operand[i].flags & WHOLE) && room >= PACK) store_pack(reinterpret_cast<Out*>(address), elements);
  else if (room > 0) scatter<Out>(elements, geometry, i, address, room);
}

template <class T> INLINE void add_to(Elements<T>& totals, const Elements<T>& terms) {
#pragma unroll
  for (int k = 0; k < PACK; ++k) totals.at[k] = totals.at[k] + terms.at[k];
}

template <class T> INLINE T shuffle_down(T value, int distance) {
  if constexpr (is_complex<T>) return {shuffle_down(value.real, distance), shuffle_down(value.imag, distance)};
  else return __shfl_down_sync(~0u, value, distance);
}

// Leaves the sum of each row in the first element of its first lane.
template <class T> INLINE void sum_lanes(Elements<T>& terms, int lanes, int lane) {
  T sum = terms.at[0];
#pragma unroll
  for (int k = 1; k < PACK; ++k) sum = sum + terms.at[k];
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    const T other = shuffle_down(sum, distance);
    if (lane + distance < lanes) sum = sum + other;
  }
  terms.at[0] = sum;
}

// Leaves the sum of all rows in the first. Each round the upper half is added to the lower.
template <class T> INLINE void sum_rows(Elements<T>& terms, int rows, int lanes, int row, int lane) {
  __shared__ Elements<T> handed[THREADS];
#pragma unroll 1
  while (rows > 1) {
    const int lower = (rows + 1) / 2;
    if (row >= lower && row < rows) handed[row * lanes + lane] = terms;
    __syncthreads();
    if (row + lower < rows) add_to(terms, handed[(row + lower) * lanes + lane]);
    rows = lower;
  }
  __syncthreads();
}

template <int operand> using Term = Working<Stored<operand>>;

// Adds this step's terms into output i, and stores what is complete. All threads of the block come here.
template <int i>
INLINE void sum_and_store(Elements<Term<i>>& terms, Elements<Term<i>>& totals, const Geometry& geometry,
                          const Thread& thread, int first_room, bool last) {
  const int flags = geometry.operand[i].flags;
  int room = thread.room();
  if (flags > WHOLE) {
    if (room > 0 && room < PACK) {
#pragma unroll
      for (int k = 0; k < PACK; ++k) terms.at[k] = k < room ? terms.at[k] : Term<i>(0);
    }
    if (flags & OVER_STEPS) {
      add_to(totals, terms);
      if (!last) return;
      terms = totals, room = first_room;
    }
    if (flags & OVER_LANES) {
      sum_lanes(terms, geometry.lanes, thread.lane);
      room = thread.lane == 0 && room > 0;
    }
    if (flags & OVER_ROWS) {
      sum_rows(terms, geometry.rows, geometry.lanes, thread.row, thread.lane);
      room = thread.row == 0 ? room : 0;
    }
    if (flags & PARTIAL) return scatter<Term<i>>(terms, geometry, i, thread.address[i], room);
  }
  store<i>(terms, geometry, thread.address[i], room);
}

INLINE void run(char* const* data, const Geometry& geometry) {
  Thread thread(data, geometry);
  const int first_room = thread.room();
  Results<Term> totals = {};
#pragma unroll 1
  for (int steps_left = geometry.steps; steps_left > 0; --steps_left) {
    const int room = thread.room();
    if constexpr (SUMS) {
      Results<Term> terms = {};
      if (room > 0) terms.compute(load(geometry, thread, room));
      for_each<INPUTS, OPERANDS>([&](auto i) {
        if (data[i.value]) sum_and_store<i.value>(terms.of[i], totals.of[i], geometry, thread, first_room, steps_left == 1);
      });
    } else if (room > 0) {
      Results<Stored> results;
      results.compute(load(geometry, thread, room));
      for_each<INPUTS, OPERANDS>([&](auto i) {
        if (data[i.value]) store<i.value>(results.of[i], geometry, thread.address[i.value], room);
      });
    }
    thread.advance(geometry);
  }
}
