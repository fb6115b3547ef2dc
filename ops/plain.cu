// Bring images that are already pixels into the form that resampling reads.
//
//   bytes   the images as uploaded: grey, RGB, or RGB with a fourth channel to ignore; HWC or CHW
//           `channels` is the bytes of a pixel: for masks of a u8 or an int, and for floats of all channels.
//           With null, starts are addresses.
//   images  one record each
//   pixels  RGBX words, or planes of floats, row after row
//   tables  float[][table_size]: what masks' values become; others stay as they are
//
// blockIdx.y picks the image, and blocks loop over its pixels.
// Reference: Pillow's convert("RGB") and convert("L").

#include "cuda/common.cuh"

constexpr int PLAIN_THREADS = 256;

struct Plain {
  i64 start;   // in `bytes`
  i64 origin;  // in `pixels`
  int height;
  int width;
  int channels;
  int planar;
  int table;  // of a mask
};

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
spread_pixels(const u8* bytes, const Plain* images, u32* pixels, int grey) {
  const Plain image = images[blockIdx.y];
  const int area = image.height * image.width;
  const i64 pixel_step = image.planar ? 1 : image.channels;
  const i64 channel_step = image.channels == 1 ? 0 : image.planar ? area : 1;
  for (int i = blockIdx.x * PLAIN_THREADS + threadIdx.x; i < area; i += gridDim.x * PLAIN_THREADS) {
    const u8* source = (const u8*)(i64(bytes) + image.start) + i * pixel_step;
    const u32 pixel = pack_pixel(source[0], source[channel_step], source[2 * channel_step]);
    pixels[image.origin + i] = grey ? to_grey(pixel) : pixel;
  }
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
spread_masks(const u8* bytes, const Plain* images, float* pixels, const float* tables, int table_size) {
  const Plain image = images[blockIdx.y];
  const int area = image.height * image.width;
  for (int i = blockIdx.x * PLAIN_THREADS + threadIdx.x; i < area; i += gridDim.x * PLAIN_THREADS) {
    u32 value = 0;  // a byte at a time, since masks of both kinds lie end to end
    for (int at = 0; at < image.channels; at++) value |= u32(bytes[image.start + i64(i) * image.channels + at]) << 8 * at;
    pixels[image.origin + i] = value < table_size ? tables[image.table * table_size + value] : int(value);
  }
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
spread_floats(const u8* bytes, const Plain* images, float* pixels, int itemsize) {
  const Plain image = images[blockIdx.y];
  const int area = image.height * image.width, channels = image.channels / itemsize;
  const u8* source = bytes + image.start;
  for (int i = blockIdx.x * PLAIN_THREADS + threadIdx.x; i < area; i += gridDim.x * PLAIN_THREADS)
    for (int channel = 0; channel < channels; channel++) {
      const i64 to = i64(channel) * area + i, from = image.planar ? to : i64(i) * channels + channel;
      pixels[image.origin + to] =
          itemsize == 2 ? from_float16(((const u16*)source)[from], false) : ((const float*)source)[from];
    }
}
