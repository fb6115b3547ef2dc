// Paint a rectangle over each of a stage's results, touching no other pixel.
//
// `boxes` and `values` are as in patches.py. blockIdx.y picks the image, and blocks along x share its rectangle.

constexpr int PAINT_THREADS = 256;

struct Patch {
  i64 top, left, height, width, first, stride;
};

extern "C" __global__ void __launch_bounds__(PAINT_THREADS)
paint(const Axis* axes, u8* out, const i64* offsets, int channels, int pixel_stride, int format, const Patch* boxes,
      const float* values, int value_count) {
  const Result result(axes, out, offsets, channels, pixel_stride, format);
  const Patch patch = boxes[blockIdx.y];
  const int across = patch.width, area = patch.height * across;
  for (int i = blockIdx.x * PAINT_THREADS + threadIdx.x; i < area; i += gridDim.x * PAINT_THREADS)
    for (int channel = 0; channel < channels; channel++) {
      const float value = values[(patch.first + patch.stride * (u64(i) * channels + channel)) % value_count];
      result.at(patch.top + i / across, patch.left + i % across, channel, [=](auto* out) { assign(*out, value); });
    }
}
