// Blend each RGBX pixel with the mean of its 3 x 3 neighbourhood, in which it counts five times.
// The outermost pixels stay as they are.

extern "C" __global__ void __launch_bounds__(EFFECT_THREADS)
sharpen(u32* pixels, const i64* sources, const i64* sizes, const i64* targets, const double* factors) {
  if (sources[blockIdx.y] == targets[blockIdx.y]) return;
  const u32* __restrict__ const source = pixels + sources[blockIdx.y];
  u32* __restrict__ const target = pixels + targets[blockIdx.y];
  const int height = sizes[blockIdx.y], width = sizes[gridDim.y + blockIdx.y];
  const float smooth_share = 1 - factors[blockIdx.y];
  share_out(height * width, [&](int i) {
    const int y = i / width, x = i % width;
    const bool inside = y > 0 && y < height - 1 && x > 0 && x < width - 1;
    target[i] = !inside ? source[i] : make_pixel([&](int channel) {
      const float level = level_of(source[i], channel);
      float sum = 4 * level;
      for (int row = -1; row <= 1; row++)
        for (int column = -1; column <= 1; column++) sum += level_of(source[i + row * width + column], channel);
      return to_level(fmaf(round_down(sum * (1.f / 13) + 0.5f) - level, smooth_share, level));
    });
  });
}
