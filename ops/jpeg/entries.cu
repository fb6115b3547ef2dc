// A cache's entries: all that decoding needs of a file, once its scan has been searched.
//
//   tables   three for quantisation and four for Huffman, each in a slot of its own, as the file has them
//   starts   a PackedStart for each MCU, and one for the end
//   scan     unstuffed, from the next multiple of 16, with at least SPARE_BYTES after it
//
// An entry lies in device memory or in pinned host memory, and both kernels reach it by its address.

#include "huffman.cuh"

constexpr int QUANTISATION_SLOT = 144;
constexpr int HUFFMAN_SLOT = 272;
constexpr int HUFFMAN_OFFSET = 3 * QUANTISATION_SLOT;
constexpr int STARTS_OFFSET = 1536;
constexpr int SPARE_BYTES = 32;

constexpr int PREDICTOR_BITS = 12;
constexpr int POSITION_BITS = 64 - 3 * PREDICTOR_BITS;
constexpr int MAX_ENTRY_BYTES = 1 << (POSITION_BITS - 3);

constexpr int KEEP_THREADS = 256;
constexpr int GATHER_THREADS = 1024;

struct PackedStart {
  u64 packed;

  __device__ static PackedStart make(const Start& start) {
    u64 packed = start.bit;
    for (int c = 0; c < 3; c++) packed |= u64(predictor(start.dc, c)) << (64 - PREDICTOR_BITS) >> PREDICTOR_BITS * c;
    return {packed};
  }

  __device__ u32 bit() const { return packed & ((1 << POSITION_BITS) - 1); }
  __device__ int dc(int component) const { return i64(packed << PREDICTOR_BITS * component) >> (64 - PREDICTOR_BITS); }
};

// Write the entries of the images that have an address. blockIdx.y picks the image, and blocks along x share it.
// `kept` describes each entry as if it were a file.
extern "C" __global__ void __launch_bounds__(KEEP_THREADS)
keep(const u8* files, const u8* scans, const Jpeg* jpegs, const Jpeg* kept, const Start* starts, Verdict* verdicts) {
  const Jpeg &jpeg = jpegs[blockIdx.y], &entry = kept[blockIdx.y];
  Verdict& verdict = verdicts[blockIdx.y];
  if (!entry.entry || verdict.broken) return;
  u8* const out = (u8*)entry.entry;
  const int first = blockIdx.x * KEEP_THREADS + threadIdx.x, step = gridDim.x * KEEP_THREADS;

  for (int at = first; at < HUFFMAN_OFFSET + HUFFMAN_TABLES * HUFFMAN_SLOT; at += step) {
    const int past = at - HUFFMAN_OFFSET;
    const int from = past < 0 ? jpeg.quantisation[at / QUANTISATION_SLOT] + at % QUANTISATION_SLOT
                              : jpeg.huffman[past / HUFFMAN_SLOT] + past % HUFFMAN_SLOT;
    out[at] = files[jpeg.file + min(from, jpeg.length - 1)];
  }
  for (int mcu = first; mcu <= jpeg.mcus; mcu += step) {
    Start start = start_of(jpeg, starts, mcu);
    start.bit += 8 * entry.scan;
    const PackedStart packed = PackedStart::make(start);
    for (int c = 0; c < 3; c++)  // such a DC value alone would overflow its block
      if (packed.dc(c) != predictor(start.dc, c)) verdict.overflows = 1;
    ((PackedStart*)(out + STARTS_OFFSET))[mcu] = packed;
  }
  for (int i = first; 16 * i < verdict.scan_bytes; i += step)
    ((uint4*)(out + entry.scan))[i] = ((const uint4*)(scans + jpeg.file))[i];
}

// A warp copies these 16-byte units. All loads of a round go out together, since the bus is slow to answer.
__device__ inline void copy_units(uint4* to, const uint4* from, int begin, int end) {
  constexpr int AT_ONCE = 4;
  for (int at = begin + threadIdx.x % WARP; at < end; at += AT_ONCE * WARP) {
    uint4 units[AT_ONCE] = {};
    for (int i = 0; i < AT_ONCE; i++) if (at + i * WARP < end) units[i] = from[at + i * WARP];
    for (int i = 0; i < AT_ONCE; i++) if (at + i * WARP < end) to[at + i * WARP] = units[i];
  }
}

// Fetch what the windows need of their entries: the tables, their MCUs' starts, and those MCUs' bits. Bytes keep
// their offsets within `copies`. A warp takes 32 MCUs of a task of decode_blocks at a time, so a few blocks can
// keep the bus busy and leave the other multiprocessors free.
extern "C" __global__ void __launch_bounds__(GATHER_THREADS)
gather(const Jpeg* jpegs, const Task* tasks, int task_count, u8* copies, Start* starts) {
  const int lane = threadIdx.x % WARP;
  for (int at = blockIdx.x * GATHER_THREADS + threadIdx.x; at < task_count * MCUS_PER_TASK; at += gridDim.x * GATHER_THREADS) {
    const Task task = tasks[at / MCUS_PER_TASK];
    const Jpeg& jpeg = jpegs[task.image];
    const uint4* const from = (const uint4*)jpeg.entry;
    uint4* const to = (uint4*)(copies + jpeg.file);
    const int number = task.part * MCUS_PER_TASK + at % MCUS_PER_TASK;
    const Place place(jpeg, number);
    const bool inside = place.y < jpeg.window_rows, ends_run = lane == WARP - 1 || place.x == jpeg.window_columns - 1;
    const PackedStart* const own = (const PackedStart*)(jpeg.entry + STARTS_OFFSET) + place.mcu(jpeg);
    const PackedStart start = inside ? own[0] : PackedStart{}, next = inside && ends_run ? own[1] : PackedStart{};
    if (number < WARP) copy_units(to, from, 0, STARTS_OFFSET / 16);
    if (inside)
      starts[jpeg.starts + place.mcu(jpeg)] = {dc_sum(0, start.dc(0)) + dc_sum(1, start.dc(1)) + dc_sum(2, start.dc(2)), start.bit()};

    int first = 0;  // the lane that begins a run of neighbours in one row
    for (u32 lasts = __ballot_sync(~0u, inside && ends_run); lasts; lasts &= lasts - 1) {
      const int last = __ffs(lasts) - 1;
      const u32 begin = __shfl_sync(~0u, start.bit(), first), end = __shfl_sync(~0u, next.bit(), last);
      copy_units(to, from, begin / 128, (end + FetchedBits::AHEAD) / 128 + 1);
      first = last + 1;
    }
  }
}
