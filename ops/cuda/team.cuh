// Sums over a team: TEAM consecutive threads of a block.

#include "common.cuh"

// Replace each value with its sum over the team's threads that are a multiple of LANES away. All get the
// same bits. TEAM and LANES are powers of two, LANES is at most WARP, and the whole block must call.
template <int THREADS, int TEAM, int LANES, class T, int N>
__device__ inline void team_sum(T (&values)[N]) {
#pragma unroll
  for (int distance = LANES; distance < (TEAM < WARP ? TEAM : WARP); distance *= 2)
#pragma unroll
    for (int i = 0; i < N; i++) values[i] += __shfl_xor_sync(~0u, values[i], distance);

  if constexpr (TEAM > WARP) {
    __shared__ T warp_sums[N][LANES][THREADS / WARP];
    const int lane = threadIdx.x % LANES, first_warp = threadIdx.x / TEAM * (TEAM / WARP);
    __syncthreads();  // an earlier call may still be reading warp_sums
#pragma unroll
    for (int i = 0; i < N; i++)
      if (threadIdx.x % WARP < LANES) warp_sums[i][lane][threadIdx.x / WARP] = values[i];
    __syncthreads();  // all warps have written
#pragma unroll
    for (int i = 0; i < N; i++) {
      values[i] = 0;
      for (int warp = 0; warp < TEAM / WARP; warp++) values[i] += warp_sums[i][lane][first_warp + warp];
    }
  }
}
