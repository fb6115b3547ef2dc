// Work out which source pixels each output row and column reads, and with what weights.
//
// Cropping, resizing, blurring, padding and mirroring all treat rows and columns separately, so two tables per
// image describe any mix of them. Resize weights are Pillow's, computed in its order so that they round alike.
//
// blockIdx.x picks the image and blockIdx.y the axis (0 for rows, 1 for columns).

#include "../cuda/common.cuh"

constexpr int NEAREST = 0;
constexpr int BILINEAR = 1;
constexpr int BICUBIC = 2;
constexpr int GAUSSIAN = 3;

constexpr int CONSTANT = 0;
constexpr int EDGE = 1;
constexpr int REFLECT = 2;
constexpr int SYMMETRIC = 3;

constexpr int WEIGHT_BITS = 22;
constexpr int TAPS_THREADS = 256;

// The position in [low, high) that shows at `position`, or -1 for the fill colour.
__device__ inline int apply_border(int position, int low, int high, int border) {
  if (position >= low && position < high) return position;
  if (border == CONSTANT) return -1;
  if (border == EDGE || high - low == 1) return clamp(position, low, high - 1);
  const int repeats_edge = border == SYMMETRIC, period = 2 * (high - low - 1 + repeats_edge);
  const int phase = ((position - low) % period + period) % period;
  return low + (phase < high - low ? phase : period - repeats_edge - phase);
}

// One axis of one image; axis.py explains the fields that it shares.
struct Axis {
  i64 origin;  // the two axes' origins add up to the index of the first source pixel
  i64 table;  // where its taps start: `size` first pixels, `size` counts, then `size` weights for each tap
  int stride;  // signed distance between source pixels
  int length;
  int resized;
  float sigma;
  int radius;
  int low;
  int high;
  int first;
  int step;
  int size;

  __device__ int shown_at(int output, int border) const {
    return apply_border(first + step * output, low, high, border);
  }
};

__device__ inline double filter_at(int filter, double x) {
  x = fabs(x);
  if (filter == BILINEAR) return x < 1 ? 1 - x : 0;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// Write `count` weights, `size` apart, in the proportions of `raw(tap)`.
template <class Raw>
__device__ inline void write_weights(int* weights, int size, int count, Raw raw) {
  decltype(raw(0)) sum = 0;
  for (int tap = 0; tap < count; tap++) sum += raw(tap);
  for (int tap = 0; tap < count; tap++) {
    const double weight = raw(tap) / sum * (1 << WEIGHT_BITS);
    weights[i64(tap) * size] = int(weight < 0 ? weight - 0.5 : weight + 0.5);
  }
}

// The one source pixel that shows at `position`.
//
// Pillow adds `scale` once per position, and its rounding errors decide the ties. Between two powers of two, every
// addition after the first advances by the same rounded increment, so those are taken in one exact step.
__device__ inline int nearest(const Axis& axis, int position) {
  if (axis.length == axis.resized) return position;
  const double scale = double(axis.length) / axis.resized;
  double centre = scale * 0.5, next_power = 1.0 / (1 << 30);
  for (int remaining = position; remaining > 0; remaining--) {
    while (next_power <= centre) next_power *= 2;
    centre += scale;
    if (centre + scale < next_power) {
      const double increment = (centre + scale) - centre;
      const int steps = min(remaining - 1, int((next_power - centre) / increment) - 1);
      centre += steps * increment;
      remaining -= steps;
    }
  }
  return min(int(centre), axis.length - 1);
}

extern "C" __global__ void __launch_bounds__(TAPS_THREADS)
build_taps(const Axis* axes, int* taps, int filter, int border) {
  const Axis axis = axes[blockIdx.y * gridDim.x + blockIdx.x];
  const double scale = double(axis.length) / axis.resized, stretch = fmax(scale, 1.0), squeeze = 1 / stretch;
  const double support = (filter == BICUBIC ? 2 : 1) * stretch;
  for (int output = threadIdx.x; output < axis.size; output += TAPS_THREADS) {
    int *const entry = taps + axis.table + output, *const weights = entry + 2 * axis.size;
    const int position = axis.shown_at(output, border);
    int first = 0, count = 0;
    if (position >= 0 && axis.radius) {
      first = max(position - axis.radius, 0);
      count = min(position + axis.radius + 1, axis.length) - first;
      const auto bell = [&](int at) {
        const float distance = (at - position) / axis.sigma;
        return abs(at - position) <= axis.radius ? expf(-0.5f * distance * distance) : 0;
      };
      write_weights(weights, axis.size, count, [&](int tap) {  // a pixel also stands for its mirror images
        const int at = first + tap, last = axis.length - 1;
        return bell(at) + (at > 0 ? bell(-at) : 0) + (at < last ? bell(2 * last - at) : 0);
      });
    } else if (position >= 0 && (axis.length == axis.resized || filter == NEAREST)) {
      first = nearest(axis, position);
      count = 1;
      *weights = 1 << WEIGHT_BITS;
    } else if (position >= 0) {
      const double centre = (position + 0.5) * scale;
      first = max(int(centre - support + 0.5), 0);
      count = min(int(centre + support + 0.5), axis.length) - first;
      write_weights(weights, axis.size, count,
                    [&](int tap) { return filter_at(filter, (first + tap - centre + 0.5) * squeeze); });
    }
    entry[0] = first;
    entry[axis.size] = count;
  }
}
