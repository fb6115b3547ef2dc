// Means and variances of channels, by teams of threads. instance.cu explains strips and pieces.

#include "../cuda/team.cuh"
#include "../cuda/vector.cuh"

constexpr int THREADS = 128;

template <class Real, int SLOTS>
struct Moments {
  Real mean[SLOTS], variance[SLOTS];
};

// Sums of deviations from a guess at the mean. A near guess keeps the variance from cancelling.
template <class Real, int SLOTS>
struct Deviations {
  Real sums[2 * SLOTS] = {};  // of them, then of their squares

  template <class Result>
  __device__ Moments<Result, SLOTS> about(const Result (&guess)[SLOTS], Real count) const {
    Moments<Result, SLOTS> moments;
    const Real share = Real(1) / count;
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
      const Real error = sums[slot] * share, variance = sums[SLOTS + slot] * share - error * error;
      moments.mean[slot] = guess[slot] + error;
      moments.variance[slot] = variance < 0 ? 0 : variance;
    }
    return moments;
  }
};

// Two ways to deal a piece to a team, as LOADS vectors for each thread. Element i of a thread's load k counts
// towards `slot(k, i)`. Turned by the thread's `phase`, slots are the channels of its lane. The loads of a
// `cycle` end on a whole pixel.

// Few channels: one strip takes all, and vectors run across pixels. VECTOR divides a slab.
template <int CHANNELS, int VECTOR_, int TEAM_, int LOADS_>
struct Packed {
  static constexpr int VECTOR = VECTOR_, TEAM = TEAM_, LOADS = LOADS_, SLOTS = CHANNELS, LANES = 1;
  static constexpr int PIXELS = TEAM * LOADS * VECTOR / CHANNELS;
  static_assert(LOADS * VECTOR % CHANNELS == 0, "a piece is whole pixels");

  __device__ static constexpr int cycle(int loads = 1) { return loads * VECTOR % CHANNELS ? cycle(loads + 1) : loads; }
  __device__ static i64 strips(i64) { return 1; }
  __device__ static int slot(int load, int element) { return (load * TEAM * VECTOR + element) % CHANNELS; }
  __device__ static int phase(int thread) { return thread * VECTOR % CHANNELS; }
  __device__ static int offset(int thread, int load, i64) { return (thread + load * TEAM) * VECTOR; }
  __device__ static bool holds(int thread, int load, int pixels) { return offset(thread, load, 0) < pixels * CHANNELS; }
};

// Many channels: LANES threads share a pixel of the strip. VECTOR divides the channels.
template <int LANES_, int VECTOR_, int TEAM_, int LOADS_>
struct Striped {
  static constexpr int VECTOR = VECTOR_, TEAM = TEAM_, LOADS = LOADS_, SLOTS = VECTOR, LANES = LANES_;
  static constexpr int PIXELS = TEAM * LOADS / LANES;

  __device__ static constexpr int cycle() { return 1; }
  __device__ static i64 strips(i64 pixel_size) { return (pixel_size + LANES * SLOTS - 1) / (LANES * SLOTS); }
  __device__ static int slot(int, int element) { return element; }
  __device__ static int phase(int) { return 0; }
  __device__ static int pixel(int thread, int load) { return thread / LANES + load * (TEAM / LANES); }
  __device__ static i64 offset(int thread, int load, i64 pixel_size) { return pixel(thread, load) * pixel_size; }
  __device__ static bool holds(int thread, int load, int pixels) { return pixel(thread, load) < pixels; }
};

// Move each value so many places up, around the end. An index known only at run time would cost registers
// their place, so this selects.
template <int N, class T>
__device__ inline void turn(T* values, int places) {
#pragma unroll
  for (int round = 1; round < N; round++) {
    T carried = values[N - 1];
#pragma unroll
    for (int i = 0; i < N; i++) {
      const T own = values[i];
      values[i] = round <= places ? carried : own;
      carried = own;
    }
  }
}

// The moments of a piece, of which this thread holds `vectors`. Those past its end are zeros.
// The guess is the mean of one cycle, so its squared error is at most LOADS times the variance.
template <class Deal, class In, class Real = decltype(widen(In()))>
__device__ inline auto measure(const Vector<In, Deal::VECTOR> (&vectors)[Deal::LOADS], int pixels) {
  constexpr int SLOTS = Deal::SLOTS, CYCLE = Deal::cycle();
  const int thread = threadIdx.x % Deal::TEAM, phase = Deal::phase(thread);
  Real guess[SLOTS] = {}, own_guess[SLOTS];
#pragma unroll
  for (int load = 0; load < CYCLE; load++)
#pragma unroll
    for (int i = 0; i < Deal::VECTOR; i++) guess[Deal::slot(load, i)] += vectors[load][i];
  turn<SLOTS>(guess, phase);
  team_sum<THREADS, Deal::TEAM, Deal::LANES>(guess);
  const Real share = Real(1) / min(pixels, Deal::PIXELS * CYCLE / Deal::LOADS);
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot++) own_guess[slot] = guess[slot] *= share;
  turn<SLOTS>(own_guess, (SLOTS - phase) % SLOTS);

  Deviations<Real, SLOTS> deviations;
#pragma unroll
  for (int load = 0; load < Deal::LOADS; load++)
    if (Deal::holds(thread, load, pixels))
#pragma unroll
      for (int i = 0; i < Deal::VECTOR; i++) {
        const int slot = Deal::slot(load, i);
        const Real deviation = vectors[load][i] - own_guess[slot];
        deviations.sums[slot] += deviation;
        deviations.sums[SLOTS + slot] = fma(deviation, deviation, deviations.sums[SLOTS + slot]);
      }
  turn<SLOTS>(deviations.sums, phase);
  turn<SLOTS>(deviations.sums + SLOTS, phase);
  team_sum<THREADS, Deal::TEAM, Deal::LANES>(deviations.sums);
  return deviations.about(guess, pixels);
}

// The moments of a strip from those of its pieces. The guess is the mean of the first, so its squared error
// is at most the variance times their number. The host picks a Sum that can spare so much precision.
template <class Deal, class Sum, class Real, int SLOTS>
__device__ inline Moments<Real, SLOTS> add_up(const Mailbox<Moments<Real, SLOTS>>* lane_mailboxes, i64 pixels) {
  const Moments<Real, SLOTS> first = lane_mailboxes[0].receive();
  Deviations<Sum, SLOTS> deviations;
  for (i64 piece = threadIdx.x / Deal::LANES; piece * Deal::PIXELS < pixels; piece += THREADS / Deal::LANES) {
    const Moments<Real, SLOTS> moments = lane_mailboxes[piece * Deal::LANES].receive();
    const Sum count = min(pixels - piece * Deal::PIXELS, i64(Deal::PIXELS));
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
      const Sum deviation = Sum(moments.mean[slot]) - first.mean[slot];
      deviations.sums[slot] += count * deviation;
      deviations.sums[SLOTS + slot] += count * (moments.variance[slot] + deviation * deviation);
    }
  }
  team_sum<THREADS, THREADS, Deal::LANES>(deviations.sums);
  return deviations.about(first.mean, pixels);
}
