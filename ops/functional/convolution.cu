// Direct convolution over few channels, where matrix units would idle, and its filter gradient.
//
// tiles.cuh has the walk that both share. Consecutive blocks take the parts of the same pixels, so that the
// input comes from the L2 cache for all but one. Sums are float32.
// Reference: library.py.

#include "../cuda/team.cuh"
#include "../pointwise.cuh"
#include "tiles.cuh"

constexpr int THREADS = 128;
constexpr int GRADIENT_BLOCKS = 3;  // on each multiprocessor

// Convolution, or transposed convolution, which is also the input's gradient. `bias` may be null.
// A thread takes ROUNDS tiles, which pays for loading the weights where tiles are little work.
template <class Walk, int ROUNDS, class End, class T = typename Walk::In::Element>
__global__ void __launch_bounds__(THREADS, 4)
convolve(const T* __restrict__ x, const T* __restrict__ filter, const T* __restrict__ bias,
         typename Walk::Out::Element* __restrict__ y, Sizes sizes, End ending) {
  constexpr int HEIGHT = Walk::Rows::TILE, WIDTH = Walk::Columns::TILE, OUTPUTS = Walk::OUTPUTS;
  constexpr int WEIGHTS = Walk::Rows::TAPS * Walk::ROW_WEIGHTS;
  const Walk tiles = {sizes, blockIdx.x % sizes.parts};

  struct alignas(16) Row { float weights[Walk::ROW_WEIGHTS]; };
  __shared__ Row rows[Walk::Rows::TAPS];
  __shared__ float biases[OUTPUTS];
  const float own_bias = bias && threadIdx.x < OUTPUTS ? widen(bias[tiles.first_output() + threadIdx.x]) : 0;
#pragma unroll 4
  for (int first = 0; first < WEIGHTS; first += THREADS) {
    const u32 i = min(first + threadIdx.x, u32(WEIGHTS - 1));  // repeats the last, to need no branch
    const u32 row = i / Walk::ROW_WEIGHTS, weight = i % Walk::ROW_WEIGHTS;
    rows[row].weights[weight] = widen(filter[tiles.filter_index(row, weight)]);
  }
  if (threadIdx.x < OUTPUTS) biases[threadIdx.x] = own_bias;
  __syncthreads();  // the part's weights are in place

#pragma unroll 1
  for (int round = 0; round < ROUNDS; round++) {
    asm volatile("" ::: "memory");  // or the compiler would hold all weights in registers, and spill
    const u32 number = (blockIdx.x / sizes.parts * ROUNDS + round) * THREADS + threadIdx.x;
    if (number >= sizes.tiles) return;
    const auto tile = tiles.at(number, x, y);
    float sums[HEIGHT * WIDTH][OUTPUTS];
#pragma unroll
    for (int i = 0; i < HEIGHT * WIDTH * OUTPUTS; i++) sums[i / OUTPUTS][i % OUTPUTS] = biases[i % OUTPUTS];
    tile.each_product([&](float value, int row, int column, int output, int tap_row, int weight) {
      float& sum = sums[row * WIDTH + column][output];
      sum = fmaf(value, rows[tap_row].weights[weight], sum);
    });
#pragma unroll
    for (int row = 0; row < HEIGHT; row++)
      tile.out.template store<WIDTH>(row, [&](int column, int output) {
        return ending(sums[row * WIDTH + column][output], tiles.first_output() + output);
      });
  }
}

// The filter's gradient, as float32 `shares` of the filter's shape for `add_shares`.
// A thread keeps a part's sums in registers over many tiles. If a whole filter's would not fit, the walk has
// one row of taps, and each row has blocks of its own.
template <class Walk, class T = typename Walk::In::Element>
__global__ void __launch_bounds__(THREADS, GRADIENT_BLOCKS)
correlate(const T* __restrict__ x, const T* __restrict__ dy, float* __restrict__ shares, Sizes sizes) {
  constexpr int TAP_ROWS = Walk::Rows::TAPS, WEIGHTS = TAP_ROWS * Walk::ROW_WEIGHTS;
  constexpr int BANDS = Walk::FILTER_HEIGHT / TAP_ROWS;
  const Walk tiles = {sizes, blockIdx.x % sizes.parts};
  const u32 skipped = blockIdx.x / sizes.parts % BANDS, share = blockIdx.x / sizes.parts / BANDS;

  float sums[WEIGHTS] = {};
  const u32 step = gridDim.x / sizes.parts / BANDS * THREADS;
  for (u32 number = share * THREADS + threadIdx.x; number < sizes.tiles; number += step) {
    const auto tile = tiles.at(number, x, dy, skipped);
    float gradients[Walk::Rows::TILE][Walk::Columns::TILE][Walk::OUTPUTS];
#pragma unroll
    for (int row = 0; row < Walk::Rows::TILE; row++) tile.out.template load<0>(row, gradients[row]);
    tile.each_product([&](float value, int row, int column, int output, int tap_row, int weight) {
      float& sum = sums[tap_row * Walk::ROW_WEIGHTS + weight];
      sum = fmaf(value, gradients[row][column][output], sum);
    });
  }

  team_sum<THREADS, THREADS, 1>(sums);
  if (threadIdx.x > 0) return;
  shares += i64(share) * sizes.out_channels * Walk::INPUTS * Walk::FILTER_HEIGHT * Walk::Columns::TAPS;
#pragma unroll
  for (int i = 0; i < WEIGHTS; i++)
    shares[tiles.filter_index(skipped + i / Walk::ROW_WEIGHTS, i % Walk::ROW_WEIGHTS)] = sums[i];
}

// A warp for each weight. The order is fixed, so the gradient is the same on every run.
template <class T>
__global__ void __launch_bounds__(THREADS) add_shares(const float* shares, T* gradient, i64 weights, int count) {
  const i64 weight = (i64(blockIdx.x) * THREADS + threadIdx.x) / WARP;
  if (weight >= weights) return;
  float sum[1] = {};
  for (int share = threadIdx.x % WARP; share < count; share += WARP) sum[0] += shares[share * weights + weight];
  team_sum<THREADS, WARP, 1>(sum);
  if (threadIdx.x % WARP == 0) assign(gradient[weight], sum[0]);
}
