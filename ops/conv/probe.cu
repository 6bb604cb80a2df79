// Made-up operands for trying a plan, and what its result should be. Every float type is handled as bits.

using Bits = unsigned long long;
using Index = long long;

// In the order that probe.py packs them. Shapes and strides are NCHW, for input, filter and output.
struct Probe {
    Index item_bytes, mantissa_bits, result, groups;
    Index shape[3][4], stride[3][4];
    Index step[2], dilation[2], pad[2];
};
enum Role { INPUT, FILTER, OUTPUT };

__device__ Bits scramble(Index role, Index offset) {
    Bits bits = (Bits(offset) * 4 + role + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93ull;
    bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93ull;
    return bits ^ (bits >> 32);
}

// Elements have a random sign and mantissa, and a magnitude from 1/4 to 1.
__device__ double value(const Probe& probe, Role role, Index a, Index b, Index c, Index d) {
    const Index* stride = probe.stride[role];
    Bits random = scramble(role, a * stride[0] + b * stride[1] + c * stride[2] + d * stride[3]);
    Bits one = 1ull << probe.mantissa_bits;
    double magnitude = ldexp(double(one | (random & (one - 1))), -int(probe.mantissa_bits + 1 + (random >> 62 & 1)));
    return random >> 63 ? -magnitude : magnitude;
}

extern "C" __global__ void fill(const Probe* probe, Index role, void* array, Index count) {
    Index offset = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (offset >= count) return;
    Index width = probe->item_bytes * 8, mantissa = probe->mantissa_bits;
    Bits random = scramble(role, offset), bias = (1ull << (width - mantissa - 2)) - 1;
    Bits bits = (random >> 63) << (width - 1) | (bias - 1 - (random >> 62 & 1)) << mantissa |
                (random & ((1ull << mantissa) - 1));
    if (width == 16) static_cast<unsigned short*>(array)[offset] = bits;
    if (width == 32) static_cast<unsigned*>(array)[offset] = bits;
    if (width == 64) static_cast<Bits*>(array)[offset] = bits;
}

// Term `term` of the sum that is the result's element `at`.
__device__ double product(const Probe& probe, const Index* at, Index term) {
    const Index *input = probe.shape[INPUT], *filter = probe.shape[FILTER], *output = probe.shape[OUTPUT];
    Index ins = filter[1], outs = filter[0] / probe.groups;
    const Index* plane = probe.result == FILTER ? output : filter;
    Index outer = term / (plane[2] * plane[3]), inner[2] = {term / plane[3] % plane[2], term % plane[3]};
    Index image = probe.result == FILTER ? outer : at[0];
    Index out = probe.result == OUTPUT ? at[1] : probe.result == FILTER ? at[0] : at[1] / ins * outs + outer;
    Index in = probe.result == OUTPUT ? outer : at[1] % ins;
    Index tap[2], pixel[2], source[2];
    for (int axis = 0; axis < 2; ++axis) {
        tap[axis] = probe.result == FILTER ? at[2 + axis] : inner[axis];
        Index shift = tap[axis] * probe.dilation[axis] - probe.pad[axis];
        if (probe.result == INPUT) {
            pixel[axis] = (at[2 + axis] - shift) / probe.step[axis];
        } else {
            pixel[axis] = probe.result == FILTER ? inner[axis] : at[2 + axis];
        }
        source[axis] = pixel[axis] * probe.step[axis] + shift;
        bool inside = 0 <= source[axis] && source[axis] < input[2 + axis] && 0 <= pixel[axis] &&
                      pixel[axis] < output[2 + axis];
        if (!inside || (probe.result == INPUT && source[axis] != at[2 + axis])) return 0;
    }
    Index channel = out / outs * ins + in;
    return (probe.result == INPUT ? 1 : value(probe, INPUT, image, channel, source[0], source[1])) *
           (probe.result == FILTER ? 1 : value(probe, FILTER, out, in, tap[0], tap[1])) *
           (probe.result == OUTPUT ? 1 : value(probe, OUTPUT, image, out, pixel[0], pixel[1]));
}

// For each of the result's `offsets`, each thread of a block sums its share of the terms, and of their squares.
extern "C" __global__ void expect(const Probe* probe, const Index* offsets, Index terms, double* sums) {
    Index at[4];
    for (int axis = 0; axis < 4; ++axis) {
        at[axis] = offsets[blockIdx.x] / probe->stride[probe->result][axis] % probe->shape[probe->result][axis];
    }
    double sum = 0, squares = 0;
    for (Index term = threadIdx.x; term < terms; term += blockDim.x) {
        double addend = product(*probe, at, term);
        sum += addend;
        squares += addend * addend;
    }
    double* own = sums + 2 * (blockIdx.x * blockDim.x + threadIdx.x);
    own[0] = sum;
    own[1] = squares;
}

// A block for each offset, and a thread for each byte of an element.
extern "C" __global__ void gather(const char* array, const Index* offsets, char* elements) {
    elements[blockIdx.x * blockDim.x + threadIdx.x] = array[offsets[blockIdx.x] * blockDim.x + threadIdx.x];
}

extern "C" __global__ void delay(Index cycles) {
    for (Index start = clock64(); clock64() - start < cycles;) {
    }
}
