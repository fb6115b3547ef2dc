// Take each pixel through its image's colour steps, in place and in registers.
//
//   kinds, amounts   [steps][images]; kinds.py says what the amounts are
//   counts           zeros, for `measure` to fill
//
// A step is a blend with some grey, a turn of the hue, or a map of levels. One of an image's steps may need
// statistics of the image as it is by then. `measure` takes the steps before that one too, and stores nothing.

constexpr int KEEP = 0;
// These do nothing to a grey image:
constexpr int SATURATION = 1;
constexpr int HUE = 2;
constexpr int PERMUTE = 3;
// These map each level by itself:
constexpr int BRIGHTNESS = 4;
constexpr int POSTERIZE = 5;
constexpr int SOLARIZE = 6;
// So do these, but they need statistics:
constexpr int CONTRAST = 7;
constexpr int AUTOCONTRAST = 8;
constexpr int EQUALIZE = 9;

constexpr int LEVELS = 256;
static_assert(LEVELS == EFFECT_THREADS, "a thread makes one entry of a table");

struct Counts {
  u64 grey_sum;
  u32 histograms[3][LEVELS];
};

// torchvision's weights, which are not Pillow's. A grey image has its level in the first byte.
__device__ inline float grey_of(u32 pixel, int channels) {
  if (channels == 1) return level_of(pixel, 0);
  return round_down(fmaf(level_of(pixel, 2), 0.114f, fmaf(level_of(pixel, 1), 0.587f, level_of(pixel, 0) * 0.2989f)));
}

__device__ inline u32 blend(u32 pixel, float share, float grey, float grey_share) {
  return make_pixel([=](int channel) { return to_level(fmaf(grey, grey_share, level_of(pixel, channel) * share)); });
}

__device__ inline u32 turn_hue(u32 pixel, float turns) {
  const float unit = 1.0 / 255;
  const float red = level_of(pixel, 0) * unit, green = level_of(pixel, 1) * unit, blue = level_of(pixel, 2) * unit;
  const float value = fmaxf(fmaxf(red, green), blue), range = value - fminf(fminf(red, green), blue);
  if (range == 0) return pixel;
  // The hue is a primary's place on the wheel, plus what the next one lacks of the value, less the third's.
  // One of those two lacks all of the range.
  const float primary = value == red ? 0 : value == green ? 2 : 4;
  const float next = value - (value == red ? blue : value == green ? red : green);
  const float third = value - (value == red ? green : value == green ? blue : red);
  const float share = fminf(next, third) / range;
  float hue = ((next < third ? share : 1) + primary - (next < third ? 1 : share)) * float(1.0 / 6) + 1;
  hue = hue - round_down(hue) + turns;
  hue = 6 * (hue - round_down(hue));

  const int sector = to_level(hue) & 7;
  const float saturation = range / value, ramp = saturation * (hue - round_down(hue));
  const float shares[] = {1, 1 - saturation, sector & 1 ? 1 - ramp : ramp + (1 - saturation)};
  const u32 choices = make_pixel([&](int choice) { return to_level(shares[choice] * value * 255.999f); });
  // Each sector's choices for red and green, and for blue, as digits. The seventh is the first again.
  const u32 red_green = __byte_perm(0x21010220, 0x201012, sector), last = 0x1200211 >> 4 * sector;
  return __byte_perm(choices, 0, __byte_perm(red_green, last & 3, 0x40));
}

// The steps of this block's image.
struct Steps {
  const i64* kinds;
  const double* amounts;
  int count, channels;
  float mean_grey;
  const u8 (*tables)[LEVELS];

  __device__ int kind(int step) const { return kinds[step * gridDim.y + blockIdx.y]; }

  // The first step of a kind from `least` on, or `count`.
  __device__ int find(int least) const {
    int step = 0;
    while (step < count && kind(step) < least) step++;
    return step;
  }

  // The steps before `end`, on four pixels at once so that they share the branches.
  __device__ void take(uint4& pixels, int end) const {
    const auto each = [&](auto map) { pixels = {map(pixels.x), map(pixels.y), map(pixels.z), map(pixels.w)}; };
    const auto each_level = [&](auto map) {
      each([=](u32 pixel) { return make_pixel([=](int channel) { return map(byte_of(pixel, channel), channel); }); });
    };
    for (int step = 0; step < end; step++) {
      const double amount = amounts[step * gridDim.y + blockIdx.y];
      const float share = amount, rest = 1 - amount;
      const int whole = ceilf(share);
      switch (channels == 1 && kind(step) <= PERMUTE ? KEEP : kind(step)) {
        case KEEP: break;
        case BRIGHTNESS: each([&](u32 pixel) { return blend(pixel, share, 0, 0); }); break;
        case CONTRAST: each([&](u32 pixel) { return blend(pixel, share, mean_grey, rest); }); break;
        case SATURATION: each([&](u32 pixel) { return blend(pixel, share, grey_of(pixel, 3), rest); }); break;
        case HUE: each([&](u32 pixel) { return turn_hue(pixel, share); }); break;
        case PERMUTE: each([&](u32 pixel) { return __byte_perm(pixel, 0, 0x4000 | whole); }); break;
        case POSTERIZE: each_level([&](int level, int) { return level & 0xFF00 >> whole; }); break;
        case SOLARIZE: each_level([&](int level, int) { return level < whole ? level : 255 - level; }); break;
        default: each_level([&](int level, int channel) { return int(tables[channel][level]); });
      }
    }
  }
};

// What this thread's level becomes. Every thread of the block must call it.
__device__ inline int table_entry(int kind, const u32* histogram) {
  __shared__ int lowest, highest;
  const int level = threadIdx.x, count = histogram[level];
  int area;
  const int below = exclusive_sum<EFFECT_THREADS>(count, area);  // its barriers end an earlier call's reads
  if (count && below == 0) lowest = level;
  if (count && below + count == area) highest = level;
  __syncthreads();  // both ends are known
  if (kind == AUTOCONTRAST)
    return lowest == highest ? level : to_level((level - lowest) / ((highest - lowest) * float(1.0 / 255)));
  const int step = (area - int(histogram[highest])) / 255;
  return step ? min((below + step / 2) / step, 255) : level;
}

extern "C" __global__ void __launch_bounds__(EFFECT_THREADS)
measure(const uint4* pixels, const i64* sources, const i64* sizes, const i64* kinds, const double* amounts,
        int step_count, int channels, Counts* counts) {
  __shared__ u32 histograms[3][LEVELS];
  const Steps steps = {kinds, amounts, step_count, channels};
  const int measured = steps.find(CONTRAST), area = sizes[blockIdx.y] * sizes[gridDim.y + blockIdx.y];
  if (measured == step_count) return;
  const bool only_grey = steps.kind(measured) == CONTRAST;
  for (int channel = 0; channel < 3; channel++) histograms[channel][threadIdx.x] = 0;
  __syncthreads();  // all bins are empty

  u64 grey_sum = 0;
  share_out((area + 3) / 4, [&](int i) {
    uint4 four = pixels[sources[blockIdx.y] / 4 + i];
    steps.take(four, measured);
    const u32 words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int j = 0; j < 4; j++) {
      if (4 * i + j >= area) break;
      if (only_grey) grey_sum += to_level(grey_of(words[j], channels)) & 255;
      else for (int channel = 0; channel < 3; channel++) atomicAdd(&histograms[channel][byte_of(words[j], channel)], 1u);
    }
  });
  u64 block_sum;
  exclusive_sum<EFFECT_THREADS>(grey_sum, block_sum);  // its barriers also complete the histograms
  Counts& total = counts[blockIdx.y];
  if (threadIdx.x == 0) atomicAdd(&total.grey_sum, block_sum);
  for (int channel = 0; channel < 3; channel++)
    if (const u32 count = histograms[channel][threadIdx.x]) atomicAdd(&total.histograms[channel][threadIdx.x], count);
}

extern "C" __global__ void __launch_bounds__(EFFECT_THREADS)
recolour(uint4* pixels, const i64* sources, const i64* sizes, const i64* kinds, const double* amounts,
         int step_count, int channels, const Counts* counts) {
  __shared__ u8 tables[3][LEVELS];
  Steps steps = {kinds, amounts, step_count, channels, 0, tables};
  if (steps.find(KEEP + 1) == step_count) return;
  const int measured = steps.find(CONTRAST), area = sizes[blockIdx.y] * sizes[gridDim.y + blockIdx.y];
  const int kind = measured < step_count ? steps.kind(measured) : KEEP;
  if (kind == CONTRAST) {
    steps.mean_grey = float(counts[blockIdx.y].grey_sum) / area;
  } else if (kind != KEEP) {
    for (int channel = 0; channel < 3; channel++)
      tables[channel][threadIdx.x] = table_entry(kind, counts[blockIdx.y].histograms[channel]);
    __syncthreads();  // the tables are complete
  }
  uint4* const image = pixels + sources[blockIdx.y] / 4;
  share_out((area + 3) / 4, [&](int i) {
    uint4 four = image[i];
    steps.take(four, step_count);
    image[i] = four;
  });
}
