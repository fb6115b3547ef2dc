// Sample each image along an affine map, as torch's grid_sample does.
//
//   new_sizes   of the results, as `sizes`
//   matrices    float[images][2][3]: from a result's (x, y, 1) to its source's, both about their centres
//   taps        along each axis: 1 for nearest, 2 for bilinear, 4 for bicubic
//   planes      of floats, or 0 for RGBX
//   fill        a value for each channel, or null. torchvision fades the edges into it a second time.

// Where a position of the result lies along one axis of the source, whose pixels are at whole numbers.
struct Projection {
  float per_x, per_y, offset, half;

  __device__ Projection(const float* row, int length) : half(0.5f * length) {
    per_x = row[0] / half, per_y = row[1] / half, offset = row[2] / half;
  }
  __device__ float operator()(float x, float y) const {
    return fmaf(x * per_x + y * per_y + offset + 1, half, -0.5f);
  }
};

template <int TAPS>
__device__ inline float tap_weight(float distance) {
  const float d = fabsf(distance), a = -0.75f;
  if (TAPS < 4) return TAPS == 1 ? 1 : 1 - d;
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
}

template <int TAPS>
__device__ inline u32 sample(const u32* __restrict__ source, int height, int width, float x, float y, bool floats,
                             const float* fill) {
  const float left = TAPS == 1 ? rintf(x) : floorf(x) - (TAPS / 2 - 1);
  const float top = TAPS == 1 ? rintf(y) : floorf(y) - (TAPS / 2 - 1);
  float sums[3] = {}, covered = 0;
  for (int down = 0; down < TAPS; down++)
    for (int across = 0; across < TAPS; across++) {
      const float row = top + down, column = left + across;
      if (!(row >= 0 && row < height && column >= 0 && column < width)) continue;
      const u32 word = source[min(int(row), height - 1) * width + min(int(column), width - 1)];
      if (TAPS == 1) return word;
      const float weight = tap_weight<TAPS>(y - row) * tap_weight<TAPS>(x - column);
      for (int i = 0; i < 3; i++) sums[i] = fmaf(floats ? __uint_as_float(word) : level_of(word, i), weight, sums[i]);
      covered += weight;
    }
  const auto value = [&](int i) { return fill ? (sums[i] - fill[i]) * covered + fill[i] : sums[i]; };
  return floats ? __float_as_uint(value(0)) : pack_pixel(rintf(value(0)), rintf(value(1)), rintf(value(2)));
}

extern "C" __global__ void __launch_bounds__(EFFECT_THREADS)
warp(u32* pixels, const i64* sources, const i64* sizes, const i64* targets, const i64* new_sizes,
     const float* matrices, int taps, int planes, const float* fill) {
  if (sources[blockIdx.y] == targets[blockIdx.y]) return;
  const int height = sizes[blockIdx.y], width = sizes[gridDim.y + blockIdx.y];
  const int new_height = new_sizes[blockIdx.y], new_width = new_sizes[gridDim.y + blockIdx.y];
  const Projection across(matrices + 6 * blockIdx.y, width), down(matrices + 6 * blockIdx.y + 3, height);
  for (int plane = 0; plane < max(planes, 1); plane++) {
    const u32* const source = pixels + sources[blockIdx.y] + i64(plane) * height * width;
    u32* __restrict__ const target = pixels + targets[blockIdx.y] + i64(plane) * new_height * new_width;
    const float* const colour = fill ? fill + plane : nullptr;
    share_out(new_height * new_width, [&](int i) {
      const float x = i % new_width - 0.5f * (new_width - 1), y = i / new_width - 0.5f * (new_height - 1);
      const float source_x = across(x, y), source_y = down(x, y);
      target[i] = taps == 1   ? sample<1>(source, height, width, source_x, source_y, planes, colour)
                  : taps == 2 ? sample<2>(source, height, width, source_x, source_y, planes, colour)
                              : sample<4>(source, height, width, source_x, source_y, planes, colour);
    });
  }
}
