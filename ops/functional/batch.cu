// Batch-norm inference and its activation in one pass.
//
//   x, y   `count` elements; element i takes the parameters at i / `run` % `period`
//   mean, variance, weight, bias  any may be null, and then does nothing
//   channel_run, channels  parameters p belong to the channel p / `channel_run` % `channels`
//
// A thread takes ROWS vectors that lie `distance` apart. The host makes that a multiple of `run` * `period`,
// so they share their parameters, and also makes sure that elements SLOTS apart in a vector share theirs.
// Reference: batch.py.

#include "../pointwise.cuh"

constexpr int THREADS = 256;

template <class In, class Out, int VECTOR, int SLOTS, int ROWS, class End>
__global__ void __launch_bounds__(THREADS)
batch_norm(const In* __restrict__ x, Out* __restrict__ y, const float* __restrict__ mean,
           const float* __restrict__ variance, const float* __restrict__ weight, const float* __restrict__ bias,
           float epsilon, i64 count, i64 distance, i64 run, i64 period, i64 channel_run, i64 channels, End ending) {
  const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * VECTOR;
  if (first >= distance) return;
  Vector<In, VECTOR> vectors[ROWS] = {};
#pragma unroll
  for (int row = 0; row < ROWS; row++)
    if (first + row * distance + VECTOR <= count) vectors[row] = Vector<In, VECTOR>::load(x + first + row * distance);

  float means[SLOTS], scales[SLOTS], biases[SLOTS];
  i64 owners[SLOTS];
  auto [runs, within] = divide(first, run);
  i64 at = divide(runs, period).remainder;
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot++) {
    means[slot] = mean ? mean[at] : 0;
    scales[slot] = (weight ? weight[at] : 1) * (variance ? rsqrtf(variance[at] + epsilon) : 1);
    biases[slot] = bias ? bias[at] : 0;
    owners[slot] = at / channel_run % channels;
    if (++within == run) within = 0, at = at + 1 == period ? 0 : at + 1;
  }
  const auto normalize = [&](float value, int element) {
    const int slot = element % SLOTS;
    return ending(fmaf(value - means[slot], scales[slot], biases[slot]), owners[slot]);
  };

  i64 index = first;
#pragma unroll
  for (int row = 0; row < ROWS; row++, index += distance) {
    if (index + VECTOR > count) {  // the tensor ends here
#pragma unroll
      for (int i = 0; i < VECTOR - 1; i++)
        if (index + i < count) assign(y[index + i], normalize(widen(x[index + i]), i));
      return;
    }
    Vector<Out, VECTOR>::of([&](int i) { return normalize(vectors[row][i], i); }).store(y + index);
  }
}
