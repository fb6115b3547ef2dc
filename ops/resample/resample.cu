// Crop, resize or blur, pad, mirror and normalize a ragged batch in one kernel, storing only the result.
//
//   source   RGBX bytes, or planes of floats; `axes` says where each image's are
//   out, offsets, channels, pixel_stride, format   see results.cuh
//   border, fill   the kind of border, and the constant one's channels in the source's units
//   plane_sizes, steps  for floats: the distance between each image's planes, and the pointwise ops
//
// blockIdx.y picks the image, and blocks along x share its 32 x 32 tiles. As in Pillow, a horizontal pass
// is rounded to 8 bits and then a vertical one. The first goes to shared memory, a band of source rows
// at a time, so a filter may have any length. A thread takes one column of four rows in the first pass,
// and four columns of one row in the second. The host has decoded every pixel that the taps name.
// Reference: cpu.py.

#include "../pointwise.cuh"
#include "taps.cu"
#include "results.cuh"
#include "paint.cu"

constexpr int TILE = WARP;
constexpr int RESAMPLE_THREADS = TILE * TILE / RUN;
constexpr int BAND_ROWS = 128;
#if __CUDA_ARCH__ >= 800
constexpr int RESIDENT_BLOCKS = 5;  // of resample_bytes, which mostly waits for memory
#else
constexpr int RESIDENT_BLOCKS = 4;
#endif

// A weighted sum of 8-bit pixels.
struct ByteSum {
  typedef u32 Pixel;
  int red = 1 << (WEIGHT_BITS - 1), green = red, blue = red;

  __device__ void add(Pixel pixel, int weight) {
    red += byte_of(pixel, 0) * weight;
    green += byte_of(pixel, 1) * weight;
    blue += byte_of(pixel, 2) * weight;
  }
  __device__ Pixel result() const { return pack_pixel(red >> WEIGHT_BITS, green >> WEIGHT_BITS, blue >> WEIGHT_BITS); }
};

// The two passes of a blur, between which torchvision does not round: levels keep 8 more bits there.
struct FirstFineSum : ByteSum {
  __device__ uint2 result() const {
    const auto fine = [](int sum) { return u32(sum - (1 << (WEIGHT_BITS - 1)) + (1 << (SHIFT - 1))) >> SHIFT; };
    return {fine(red) | fine(green) << 16, fine(blue)};
  }
  static constexpr u32 SHIFT = WEIGHT_BITS - 8;
};

struct SecondFineSum : ByteSum {
  __device__ void add(uint2 pixel, int weight) {
    red += __umulhi(pixel.x << 16, weight << 8);
    green += __umulhi(pixel.x & 0xFFFF0000, weight << 8);
    blue += __umulhi(pixel.y << 16, weight << 8);
  }
};

// A weighted sum of one channel's floats, neither rounded nor clamped.
struct FloatSum {
  typedef float Pixel;
  Pixel sum = 0;

  __device__ void add(Pixel pixel, int weight) { sum = fmaf(pixel, weight * (1.f / (1 << WEIGHT_BITS)), sum); }
  __device__ Pixel result() const { return sum; }
};

template <class T>
struct alignas(RUN * sizeof(T)) Run {
  T items[RUN];
};

// The source pixels along one axis that one output reads.
struct Taps {
  int first = 0, count = 0;  // none in a constant border, or past the output's end
  const int* weights;  // `size` apart

  __device__ Taps(const int* taps, const Axis& axis, int output) {
    const int* entry = taps + axis.table + output;
    weights = settled(entry + 2 * axis.size);
    if (output < axis.size) {
      first = entry[0];
      count = entry[axis.size];
    }
  }
};

// For an image that is neither resized nor blurred, which needs no taps. Blocks share its runs.
template <class Pixel, class Writer>
__device__ inline void move(const Pixel* __restrict__ source, const Axis* axes, int border, Writer write) {
  const Axis rows = axes[blockIdx.y], columns = axes[gridDim.y + blockIdx.y];
  const int across = (columns.size + RUN - 1) / RUN, runs = across * rows.size;
  for (int run = blockIdx.x * RESAMPLE_THREADS + threadIdx.x; run < runs; run += gridDim.x * RESAMPLE_THREADS) {
    const int y = run / across, x = run % across * RUN, row = rows.shown_at(y, border);
    Pixel pixels[RUN];
    for (int i = 0; i < RUN; i++) {
      const int column = columns.shown_at(min(x + i, columns.size - 1), border);
      const i64 index = rows.origin + columns.origin + row * rows.stride + column * columns.stride;
      pixels[i] = row < 0 || column < 0 ? write.fill() : __ldg(source + index);
    }
    write(y, x, pixels);
  }
}

template <class RowSum, class Sum, class Writer>
__device__ inline void resample(const typename Sum::Pixel* __restrict__ source, const Axis* axes,
                                const int* __restrict__ taps, Writer write) {
  typedef typename Sum::Pixel Pixel;
  typedef Run<decltype(RowSum().result())> Between;
  __shared__ Between band[BAND_ROWS][TILE / RUN];
  const Axis &rows = axes[blockIdx.y], &columns = axes[gridDim.y + blockIdx.y];
  const int height = rows.size, width = columns.size, lane = threadIdx.x % WARP;
  const int across = (width + TILE - 1) / TILE, tiles = across * ((height + TILE - 1) / TILE);

  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int left = tile % across * TILE, top = tile / across * TILE;
    const int run = threadIdx.x % (TILE / RUN), x = left + run * RUN, y = top + threadIdx.x / (TILE / RUN);
    const Taps horizontal(taps, columns, left + lane), vertical(taps, rows, y), lanes_row(taps, rows, top + lane);
    const int begin = warp_min(lanes_row.count ? lanes_row.first : rows.length);
    const int end = -warp_min(-lanes_row.first - lanes_row.count);
    const u32 inside = __ballot_sync(~0u, horizontal.count) >> run * RUN;
    const int row_stride = rows.stride, column_stride = columns.stride;
    const Pixel* const corner = settled(source + rows.origin + columns.origin);
    const int column = horizontal.first * column_stride;

    Sum sums[RUN];
    for (int band_top = begin; band_top < end; band_top += BAND_ROWS) {
      const int band_rows = min(end - band_top, BAND_ROWS);
      __syncthreads();  // the previous band has been read
      for (int row = threadIdx.x / WARP * RUN; row < band_rows; row += TILE) {
        RowSum row_sums[RUN];
        int at[RUN];  // pointers would take more registers than there are, and the loads could not overlap
        for (int i = 0; i < RUN; i++) at[i] = column + (band_top + min(row + i, band_rows - 1)) * row_stride;
        const int* weight = horizontal.weights;
#pragma unroll 1
        for (int taps_left = horizontal.count; taps_left; taps_left--, weight += width) {
          Pixel pixels[RUN];
          for (int i = 0; i < RUN; i++) pixels[i] = __ldg(corner + at[i]);
          for (int i = 0; i < RUN; i++) {
            row_sums[i].add(pixels[i], __ldg(weight));
            at[i] += column_stride;
          }
        }
        for (int i = 0; i < RUN; i++) band[row + i][lane / RUN].items[lane % RUN] = row_sums[i].result();
      }
      __syncthreads();  // the band is complete
      const int first = vertical.first - band_top;
#pragma unroll 1
      for (int row = max(first, 0); row < min(first + vertical.count, band_rows); row++) {
        const Between pixels = band[row][run];
        const int weight = __ldg(vertical.weights + (row - first) * height);
        for (int i = 0; i < RUN; i++) sums[i].add(pixels.items[i], weight);
      }
    }
    if (x >= width || y >= height) continue;

    Pixel pixels[RUN], fill = write.fill();
    for (int i = 0; i < RUN; i++) pixels[i] = vertical.count && inside >> i & 1 ? sums[i].result() : fill;
    write(y, x, pixels);
  }
}

extern "C" __global__ void __launch_bounds__(RESAMPLE_THREADS)
move_bytes(const Axis* axes, u8* out, const i64* offsets, int channels, int pixel_stride, int format,
           const u32* source, const int* taps, int border, const float* fill, const float* levels) {
  const ByteWriter write = {{axes, out, offsets, channels, pixel_stride, format}, fill, levels};
  move(source, axes, border, write);
}

extern "C" __global__ void __launch_bounds__(RESAMPLE_THREADS, RESIDENT_BLOCKS)
resample_bytes(const Axis* axes, u8* out, const i64* offsets, int channels, int pixel_stride, int format,
               const u32* source, const int* taps, int border, const float* fill, const float* levels) {
  const ByteWriter write = {{axes, out, offsets, channels, pixel_stride, format}, fill, levels};
  resample<ByteSum, ByteSum>(source, axes, taps, write);
}

extern "C" __global__ void __launch_bounds__(RESAMPLE_THREADS, 4)
blur_bytes(const Axis* axes, u8* out, const i64* offsets, int channels, int pixel_stride, int format,
           const u32* source, const int* taps, int border, const float* fill, const float* levels) {
  const ByteWriter write = {{axes, out, offsets, channels, pixel_stride, format}, fill, levels};
  if (axes[blockIdx.y].radius | axes[gridDim.y + blockIdx.y].radius)
    resample<FirstFineSum, SecondFineSum>(source, axes, taps, write);
  else move(source, axes, border, write);
}

extern "C" __global__ void __launch_bounds__(RESAMPLE_THREADS)
resample_floats(const Axis* axes, u8* out, const i64* offsets, int channels, int pixel_stride, int format,
                const float* source, const int* taps, int border, const float* fill, const i64* plane_sizes,
                const Step* steps, int step_count) {
  const Result result(axes, out, offsets, channels, pixel_stride, format);
  for (int channel = 0; channel < channels; channel++, steps += step_count, source += plane_sizes[blockIdx.y]) {
    const FloatWriter write = {result, fill, channel, steps, steps + step_count};
    if (taps) resample<FloatSum, FloatSum>(source, axes, taps, write);
    else move(source, axes, border, write);
  }
}
