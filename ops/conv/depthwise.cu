// The filter gradient of a depthwise convolution, summed in float32 in a fixed order.
// depthwise_plan.py defines the names in capitals before this: every size, the element type ITEM, and BITS,
// a type that loads a pack in one instruction.

constexpr int TAPS = TAP_ROWS * TAP_COLUMNS, SLOTS = THREADS / LANES;
constexpr int STRIPS = (OUT_HEIGHT + STRIP - 1) / STRIP;

struct Half { unsigned short bits; };
struct Bfloat { unsigned short bits; };

// Neighbouring channels, read at once.
struct Pack { ITEM items[PACK]; };

__device__ float widen(float item) { return item; }
__device__ float widen(Bfloat item) { return __uint_as_float(unsigned(item.bits) << 16); }
__device__ float widen(Half item) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(item.bits));
    return wide;
}

__device__ void narrow(float wide, float& item) { item = wide; }
__device__ void narrow(float wide, Half& item) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(item.bits) : "f"(wide)); }
__device__ void narrow(float wide, Bfloat& item) {
    unsigned bits = __float_as_uint(wide);
    item.bits = wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int HEIGHT, int WIDTH>
struct Images {
    static constexpr int COLUMN = CHANNELS_LAST ? CHANNELS : 1, ROW = WIDTH * COLUMN;
    const ITEM* corner;
    int top, left;

    __device__ Images(const ITEM* all, int image, int channel, int top, int left) : top(top), left(left) {
        int plane = CHANNELS_LAST ? channel : channel * HEIGHT * WIDTH;
        corner = all + (image * CHANNELS * HEIGHT * WIDTH + plane + top * ROW + left * COLUMN);
    }

    // Zeros outside the image.
    __device__ Pack at(int row, int column) const {
        BITS bits = {};
        if (unsigned(top + row) < HEIGHT && unsigned(left + column) < WIDTH) {
            bits = *reinterpret_cast<const BITS*>(corner + row * ROW + column * COLUMN);
        }
        Pack pack;
        memcpy(&pack, &bits, sizeof pack);
        return pack;
    }
};

// A thread walks down strips of output pixels, so that each input row that it reads serves every tap, and
// its neighbours read the memory beside it in either layout. A block has LANES packs of channels.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    partial_sums(const ITEM* __restrict__ input, const ITEM* __restrict__ grad_out, float* __restrict__ partials) {
    const int first_channel = blockIdx.x * LANES * PACK, channel = first_channel + threadIdx.x % LANES * PACK;
    float sums[PACK * TAPS] = {};
    for (int strip = blockIdx.y * SLOTS + threadIdx.x / LANES; strip < BATCH * STRIPS * OUT_WIDTH;
         strip += SPLITS * SLOTS) {
        int left = strip % OUT_WIDTH, top = strip / OUT_WIDTH % STRIPS * STRIP, image = strip / OUT_WIDTH / STRIPS;
        Images<OUT_HEIGHT, OUT_WIDTH> grads(grad_out, image, channel, top, left);
        Images<IN_HEIGHT, IN_WIDTH> pixels(input, image, channel, top * ROW_STEP - PAD_TOP, left * COLUMN_STEP - PAD_LEFT);
        Pack grad[STRIP];
#pragma unroll
        for (int row = 0; row < STRIP; ++row) grad[row] = grads.at(row, 0);
#pragma unroll
        for (int source = 0; source < (STRIP - 1) * ROW_STEP + TAP_ROWS; ++source) {
#pragma unroll
            for (int column = 0; column < TAP_COLUMNS; ++column) {
                Pack pixel = pixels.at(source, column);
#pragma unroll
                for (int row = 0; row < STRIP; ++row) {
                    int tap_row = source - row * ROW_STEP;
                    if (tap_row < 0 || tap_row >= TAP_ROWS) continue;
#pragma unroll
                    for (int item = 0; item < PACK; ++item) {
                        sums[item * TAPS + tap_row * TAP_COLUMNS + column] +=
                            widen(pixel.items[item]) * widen(grad[row].items[item]);
                    }
                }
            }
        }
    }

    // The extra column spreads the rows over the banks.
    __shared__ float shared[PACK * TAPS][THREADS + 1];
#pragma unroll
    for (int sum = 0; sum < PACK * TAPS; ++sum) shared[sum][threadIdx.x] = sums[sum];
    __syncthreads();
    for (int element = threadIdx.x; element < LANES * PACK * TAPS; element += THREADS) {
        int lane = element / (PACK * TAPS), sum = element % (PACK * TAPS);
        float total = 0;
#pragma unroll 16
        for (int slot = 0; slot < SLOTS; ++slot) total += shared[sum][slot * LANES + lane];
        partials[(first_channel * TAPS + element) * SPLITS + blockIdx.y] = total;
    }
}

// A warp for each element of the filter.
extern "C" __global__ void total_sums(const float* __restrict__ partials, ITEM* __restrict__ grad_filter) {
    int element = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (element >= CHANNELS * TAPS) return;
    float total = 0;
#pragma unroll
    for (int split = 0; split < SPLITS; split += 32) {
        if (split + lane < SPLITS) total += partials[element * SPLITS + split + lane];
    }
    for (int distance = 16; distance; distance /= 2) total += __shfl_down_sync(~0u, total, distance);
    if (lane == 0) narrow(total, grad_filter[element]);
}
