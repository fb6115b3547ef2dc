// Add up each image's levels and their squares, in integers, so that the order does not matter.
//
//   sums  u64[images][3][3], which start as zeros: pixels, levels and squares, by channel
//
// blockIdx.y picks the image, and blocks loop over its pixels.
// Reference: `sums_on_cpu` in sums.py.

#include "cuda/picture.cuh"

constexpr int SUM_THREADS = 256;
constexpr int SUM_COLUMNS = 9;

extern "C" __global__ void __launch_bounds__(SUM_THREADS)
sum_levels(const u32* pixels, const Picture* pictures, u64* sums) {
  const Picture picture = pictures[blockIdx.y];
  const int width = picture.width, area = picture.height * width;
  u64 own[SUM_COLUMNS] = {};
#pragma unroll 4
  for (int i = blockIdx.x * SUM_THREADS + threadIdx.x; i < area; i += gridDim.x * SUM_THREADS) {
    const u32 pixel = pixels[picture.at(i / width, i % width)];
    for (int channel = 0; channel < 3; channel++) {
      const u32 level = byte_of(pixel, channel);
      own[channel]++;
      own[3 + channel] += level;
      own[6 + channel] += level * level;
    }
  }
#pragma unroll
  for (int i = 0; i < SUM_COLUMNS; i++) {
    u64 total;
    exclusive_sum<SUM_THREADS>(own[i], total);
    if (threadIdx.x == 0) atomicAdd(sums + blockIdx.y * SUM_COLUMNS + i, total);
  }
}
