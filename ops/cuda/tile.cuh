// Where a block of tiled.cuh, and each of its threads, finds its elements.
//
// A block takes one tile at each step. A tile is some rows, and a row is a run of consecutive positions,
// which may span the three innermost axes. Each thread takes one pack of a row. Packs begin where memory is
// aligned, not where the run begins, so those at its ends are masked.

// An operand that is neither WHOLE nor REPEATED is accessed element by element.
enum Access {
  WHOLE = 1,     // Its packs are contiguous and aligned.
  REPEATED = 2,  // It is the same all along a run.
  STILL = 4,     // It is the same at every step.
  TURNED = 8,    // An input that is read across the rows, and handed round in shared memory.
  SUMMED = 16,
  PARTIAL = 32,  // An output that takes this block's share of each sum, unrounded.
  UNWANTED = 64,
  STRETCHES = 128,  // The tile is one run, and each of this output's sums is a stretch of it.
  STREAMED = 256,   // No other tile reads the same elements of this input.
};

// How far an address (in bytes) or a coordinate moves with each index.
struct Walk { long long row, step, block[RANK]; };

struct Loop { int count, stride; };

// Where a tile keeps the terms of each of an output's sums. `Sums` in tile.py describes it.
struct Sum {
  int sums, sums_in_row, stride, jump;
  Divisor by_sums_in_row, by_period;
  int log_sharers, rows;
  Loop outer, inner;
};

struct Geometry {
  int threads, lanes, rows, run, grid_rank;
  int steps, fewer_steps;  // A block takes the fewer if the others would pass the end.
  Divisor by_lanes, by_rows, by_period[2];
  struct { unsigned blocks; Divisor divisor; } grid[RANK];
  // Tiles overhang the first three: the run's axes, the rows' and the steps'. The last counts the elements
  // from an aligned address to the start of a run.
  struct { long long start; Walk walk; } counter[4];
  struct {
    unsigned access, stride, jump[2];
    long long begin, end;  // The offsets of the first and the last pack that lie within its memory.
    Walk walk;
  } operand[OPERANDS];
  Sum sum[SUMS ? OUTPUTS : 1];
};

// A kernel for large calls is compiled for its operands' accesses, which leaves it only the code that it runs.
constexpr bool SPECIALISED = ACCESSES[0] >= 0;

template <int i> INLINE bool is(const Geometry& geometry, unsigned access) {
  if constexpr (SPECIALISED) return ACCESSES[i] & access;
  else return geometry.operand[i].access & access;
}

// The bytes from the start of a run to a position in it. Partial sums may wrap around; the total does not.
template <int i> INLINE int offset(const Geometry& geometry, int position) {
  const auto& operand = geometry.operand[i];
  return position * operand.stride + geometry.by_period[0].divide(position) * operand.jump[0] +
         geometry.by_period[1].divide(position) * operand.jump[1];
}

constexpr unsigned FULL = (1u << PACK) - 1;

// How much of a tile exists.
struct Extent {
  int run, rows;

  INLINE int length_of(int row) const { return row < rows ? run : 0; }

  // A bit for each element that exists of the pack that starts at `first`.
  INLINE unsigned mask(int row, int first) const {
    return ~(~0u << max(min(length_of(row) - first, PACK), 0)) & ~0u << max(-first, 0);
  }
};

struct Thread {
  int row, first;  // `first` is the position of its pack in the run, and may be negative.
  int steps;
  unsigned shift;
  Extent usual, last;       // Only the last step's tile can be smaller than the others.
  char* address[OPERANDS];  // Of its pack if that is whole, of the tile if it is shared, otherwise of its row.

  INLINE Thread(char* const* data, const Geometry& geometry) {
    long long offset[OPERANDS] = {}, counter[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) counter[c] = geometry.counter[c].start;
    unsigned rest = blockIdx.x;
#pragma unroll 1
    for (int d = 0; d < geometry.grid_rank; ++d) {
      const unsigned outer = geometry.grid[d].divisor.divide(rest);
      const unsigned block = rest - outer * geometry.grid[d].blocks;
      rest = outer;
#pragma unroll
      for (int i = 0; i < OPERANDS; ++i) offset[i] += block * geometry.operand[i].walk.block[d];
#pragma unroll
      for (int c = 0; c < 4; ++c) counter[c] += block * geometry.counter[c].walk.block[d];
    }
    const auto left = [&](int c, unsigned step) { return counter[c] + step * geometry.counter[c].walk.step; };
    const auto extent = [&](unsigned step) {
      return Extent{int(min(left(0, step), 0ll + geometry.run)), int(min(left(1, step), 0ll + geometry.rows))};
    };
    steps = left(2, geometry.steps - 1) > 0 ? geometry.steps : geometry.fewer_steps;
    usual = extent(0), last = extent(steps - 1), shift = counter[3];
    row = geometry.by_lanes.divide(threadIdx.x);
    first = (threadIdx.x - row * geometry.lanes) * PACK - shift_of(geometry, row);
    for_each<0, OPERANDS>([&](auto i) {
      address[i.value] = data[i.value] + offset[i.value];
      if (is<i.value>(geometry, TURNED | SUMMED)) return;
      address[i.value] += unsigned(row) * geometry.operand[i.value].walk.row;
      if (is<i.value>(geometry, WHOLE)) address[i.value] += first * int(sizeof(Stored<i.value>));
    });
  }

  INLINE int shift_of(const Geometry& geometry, unsigned row) const {
    return (shift + row * unsigned(geometry.counter[3].walk.row)) % PACK;
  }

  // Whether some pack of the block is masked in part.
  INLINE bool is_ragged(const Geometry& geometry) const {
    return (shift | unsigned(geometry.counter[3].walk.row) | usual.run | last.run) % PACK;
  }

  // Whether its packs of whole inputs lie within their arrays, masked elements and all.
  INLINE bool stays_inside(char* const* data, const Geometry& geometry) const {
    bool inside = true;
    for_each<0, INPUTS>([&](auto i) {
      if (!is<i.value>(geometry, WHOLE) || is<i.value>(geometry, TURNED)) return;
      const auto& operand = geometry.operand[i.value];
      const long long from = address[i.value] - data[i.value], to = from + unsigned(steps - 1) * operand.walk.step;
      inside &= min(from, to) >= operand.begin & max(from, to) <= operand.end;
    });
    return inside;
  }

  INLINE void advance(const Geometry& geometry) {
    for_each<0, OPERANDS>([&](auto i) {
      if (!is<i.value>(geometry, STILL)) address[i.value] += geometry.operand[i.value].walk.step;
    });
  }

  template <int i> INLINE Stored<i>* at(int bytes) const {
    __builtin_assume(__isGlobal(address[i]));
    return reinterpret_cast<Stored<i>*>(address[i] + bytes);
  }
};

// What exists of one step's tile, and of this thread's pack in it.
struct Step {
  Extent extent;
  unsigned mask;
  bool is_last;
};
