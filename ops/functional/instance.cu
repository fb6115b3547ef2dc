// Instance norm that reads device memory once.
//
//   x, y   [slabs, pixels, pixel size]. A slab is a plane, of pixel size 1, or an image with channels last.
//   weight, bias  [channels], or null
//   means, inverse_stds  [images, channels], or both null
//   mailboxes  zeros, a Moments message for each lane of each piece and of each strip's total; only for SPLIT
//
// A strip is some neighbouring channels of a slab, and a piece is as many of its pixels as a team of threads
// holds in registers. A strip of one piece is loaded, measured and stored by its team.
//
// Longer strips are SPLIT, and blocks take turns at two roles. Even blocks measure a piece and post the
// result, and the last of a strip adds them up. Odd blocks normalize the piece that was measured `lag`
// pieces earlier, which is still in the L2 cache. `lag` is at least a strip, so nobody waits for a later block.
// Reference: instance.py.

#include "../pointwise.cuh"
#include "moments.cuh"

template <class In, class Out, class Deal, bool SPLIT, class Sum, class End, class Real = decltype(widen(In()))>
__global__ void __launch_bounds__(THREADS, 4)
instance_norm(const In* __restrict__ x, Out* __restrict__ y, const Real* __restrict__ weight,
              const Real* __restrict__ bias, Real* means, Real* inverse_stds, u64* mailboxes, float epsilon, i64 slabs,
              i64 pixels, i64 pixel_size, i64 channels, i64 lag, End ending) {
  constexpr int SLOTS = Deal::SLOTS, LANES = Deal::LANES, VECTOR = Deal::VECTOR;
  const int thread = threadIdx.x % Deal::TEAM, lane = thread % LANES;
  const bool measures = !SPLIT || blockIdx.x % 2 == 0;
  const i64 pieces = SPLIT ? (pixels + Deal::PIXELS - 1) / Deal::PIXELS : 1;
  const i64 team = (i64(blockIdx.x) * THREADS + threadIdx.x) / Deal::TEAM;
  const i64 job = SPLIT ? blockIdx.x / 2 - (measures ? 0 : lag) : team;
  if (job < 0) return;
  const auto [strip, piece] = divide(job, pieces);
  const auto [slab, strip_of_slab] = divide(strip, Deal::strips(pixel_size));
  if (SPLIT && slab >= slabs) return;

  const i64 column = (strip_of_slab * LANES + lane) * SLOTS;
  const i64 start = (slab * pixels + piece * Deal::PIXELS) * pixel_size + column;
  const bool active = slab < slabs && column < pixel_size;  // the others stay for the barriers
  const int held = active ? min(pixels - piece * Deal::PIXELS, i64(Deal::PIXELS)) : 0;
  Vector<In, VECTOR> vectors[Deal::LOADS] = {};
  const auto fetch = [&](bool last) {
#pragma unroll
    for (int load = 0; load < Deal::LOADS; load++)
      if (Deal::holds(thread, load, held)) {
        const In* const at = x + start + Deal::offset(thread, load, pixel_size);
        vectors[load] = last ? Vector<In, VECTOR>::load_last(at) : Vector<In, VECTOR>::load(at);
      }
  };
  Moments<Real, SLOTS> moments;
  if (measures) {
    fetch(false);
    moments = measure<Deal>(vectors, held);
  }
  if constexpr (SPLIT) {
    const auto lane_mailboxes = (Mailbox<Moments<Real, SLOTS>>*)mailboxes + strip * (pieces + 1) * LANES + lane;
    auto& total = lane_mailboxes[pieces * LANES];
    if (measures) {
      if (thread < LANES) lane_mailboxes[piece * LANES].post(moments);
      if (piece < pieces - 1) return;
      __syncthreads();  // this piece is posted too
      moments = add_up<Deal, Sum>(lane_mailboxes, pixels);
      if (thread < LANES) total.post(moments);
      return;
    }
    fetch(true);
    __shared__ Moments<Real, SLOTS> totals[LANES];
    if (thread < LANES) totals[lane] = total.receive();
    __syncthreads();  // all lanes' totals have come
    moments = totals[lane];
  }
  if (!active) return;

  const i64 instance = slab * pixel_size + column, channel = divide(instance, channels).remainder;
  struct { Real mean, scale, bias; int slot; } own[SLOTS];
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot++) {
    const Real mean = moments.mean[slot], inverse_std = rsqrt(moments.variance[slot] + epsilon);
    if (means && piece == 0 && thread < LANES) {
      means[instance + slot] = mean;
      inverse_stds[instance + slot] = inverse_std;
    }
    own[slot] = {mean, inverse_std * (weight ? weight[channel + slot] : 1), bias ? bias[channel + slot] : 0, slot};
  }
  turn<SLOTS>(own, (SLOTS - Deal::phase(thread)) % SLOTS);
#pragma unroll
  for (int load = 0; load < Deal::LOADS; load++)
    if (Deal::holds(thread, load, held))
      Vector<Out, VECTOR>::of([&](int i) {
        const auto [mean, scale, shift, slot] = own[Deal::slot(load, i)];
        return ending(fma(vectors[load][i] - mean, scale, shift), channel + slot);
      }).store_last(y + start + Deal::offset(thread, load, pixel_size));
}
