// Crop, mirror and normalize a uint8 batch in one pass.
//
//   x       the window's first byte in the first NHWC image; the strides are in bytes
//   mirror  a flag for each image, or null
//   y       Out[images, CHANNELS, height, width] if PLANAR, else Out[images, height, width, CHANNELS]
//
// Most of the traffic is the result, so the threads follow its order: each writes one vector of every plane,
// and gathers their bytes through the L1 cache. VECTOR divides a row of the result. Where that makes vectors short,
// a thread takes several ROWS.
// Reference: crop.py, bit for bit.

#include "../cuda/vector.cuh"

constexpr int THREADS = 128;

template <int CHANNELS>
struct Statistics {
  float mean[CHANNELS], inverse_std[CHANNELS];
};

template <class Out, int CHANNELS, bool PLANAR, int VECTOR, int ROWS>
__global__ void __launch_bounds__(THREADS)
crop_mirror_normalize(const u8* __restrict__ x, const u8* __restrict__ mirror, Out* __restrict__ y, i64 images,
                      i64 image_stride, i64 row_stride, int height, int width,
                      const __grid_constant__ Statistics<CHANNELS> statistics) {
  constexpr int PLANES = PLANAR ? CHANNELS : 1, PIXEL = CHANNELS / PLANES;
  const int pitch = width * PIXEL;
  const auto [bands, vector] = divide(i64(blockIdx.x) * THREADS + threadIdx.x, pitch / VECTOR);
  const auto [image, band] = divide(bands, (height + ROWS - 1) / ROWS);
  if (image >= images) return;
  const u32 first = vector * VECTOR;
  const int top = band * ROWS;
  x += image * image_stride;
  y += image * PLANES * height * pitch + first;

  // With a constant step from pixel to pixel, most loads need no arithmetic for their address.
  const auto copy = [&](const u8* first_pixel, int step) {
#pragma unroll 4
    for (int plane = 0; plane < PLANES; plane++) {
      const auto row = [&](int i) { return i64(min(top + i, height - 1)); };  // repeats the last, to need no branch
      Vector<Out, VECTOR> vectors[ROWS];
#pragma unroll
      for (int i = 0; i < ROWS; i++)
        vectors[i] = Vector<Out, VECTOR>::of([&](int element) {
          const u32 twin = first + element % PIXEL;  // the vector's first element of this channel
          const int column = twin / PIXEL, channel = plane + twin % PIXEL;
          const float level = (first_pixel + row(i) * row_stride + column * step + channel)[element / PIXEL * step];
          return (level - statistics.mean[channel]) * statistics.inverse_std[channel];
        });
#pragma unroll
      for (int i = 0; i < ROWS; i++) vectors[i].store_last(y + (i64(plane) * height + row(i)) * pitch);
    }
  };
  if (mirror && mirror[image]) copy(x + (width - 1) * CHANNELS, -CHANNELS);
  else copy(x, CHANNELS);
}
