// Find where every MCU starts, and check the whole scan on the way.
//
// A decoder that enters a Huffman stream at the wrong bit soon falls into step with the right one
// (Weissenberger and Schmidt, arXiv 2111.09219). So each thread walks one slice from a guess, then again from
// where the slice before it ended, until a round changes nothing. A last walk records the starts.
// A thread remembers its walks: once any guess has fallen into step, the truth follows its trail for free.
//
// A block takes one tile of slices, so the cost follows the bytes and a large file spreads over the GPU.
// It first settles alone, led in by the last slices of the tile before. That tile then posts its true exit,
// which almost always confirms the result. In a flat area one MCU repeats, and a wrong guess stays wrong. There
// the truth would move one slice a round, so it leaps to where the bits stop repeating.
//
//   mailboxes  two per task, zeroed: the tile's exit, and its DC sums
//
// Every walk ends with its slice, rounds are capped, and every write is checked against the image's MCUs.

#include "walk.cuh"

constexpr int SEARCH_THREADS = 256;
constexpr int SLICE_WORDS = 31;  // odd, so that neighbouring threads start in different banks
constexpr int LEAD_IN = 8;
constexpr int TILE_BYTES = (SEARCH_THREADS - LEAD_IN) * SLICE_WORDS * 4;

constexpr int SLICE_BITS = SLICE_WORDS * 32;
constexpr int STAGED_WORDS = SEARCH_THREADS * SLICE_WORDS + 4;  // a walk can overrun its slice by 53 bits

constexpr int REMEMBERED = 4;
constexpr int ROUNDS_ALONE = 16;
constexpr int FIRST_LEAP_ALONE = 2;  // in the first round, all threads walk from guesses
// Rounds after the true entry is known run one tile at a time. An image that needs this many goes to Pillow.
constexpr int SERIAL_ROUNDS = 1024;

// What a tile tells the next one.
struct Handover {
  u64 packed;

  __device__ static Handover make(Cursor exit, int rounds, int mcus) {
    return {exit.packed | u64(min(rounds, SERIAL_ROUNDS)) << 16 | u64(mcus) << 32};
  }

  __device__ Cursor exit() const { return {u32(packed & 0xFFFF)}; }
  __device__ int rounds() const { return packed >> 16 & 0xFFFF; }
  __device__ int mcus() const { return packed >> 32; }
};

// Notes where a walk's last MCU ends, and how long it is if all of it lies in the slice.
struct Pace {
  int end = 0, length = 0;

  __device__ void dc(int, int) {}
  __device__ void advance(int) {}
  __device__ void mcu(int finished, StagedBits, int bit) {
    length = finished > 1 ? bit - end : 0;
    end = bit;
  }
  __device__ void restart(bool, int, u32) {}
};

// A thread's latest walks, in registers.
struct Memory {
  u32 cursors[REMEMBERED];
  int mcus[REMEMBERED];

  __device__ Memory() {
    for (int i = 0; i < REMEMBERED; i++) cursors[i] = mcus[i] = -1;
  }

  __device__ void add(const Walk& walk) {
    for (int i = REMEMBERED - 1; i > 0; i--) {
      cursors[i] = cursors[i - 1];
      mcus[i] = mcus[i - 1];
    }
    cursors[0] = walk.entry.packed << 16 | walk.exit.packed;
    mcus[0] = walk.mcus;
  }

  // Completes `walk` from its entry, if that is known.
  __device__ bool recall(Walk& walk) const {
    bool known = false;
    for (int i = 0; i < REMEMBERED; i++) {
      if (cursors[i] >> 16 != walk.entry.packed) continue;
      walk = {walk.entry, {cursors[i] & 0xFFFF}, mcus[i]};
      known = true;
    }
    return known;
  }
};

// If the first thread that has just walked ended among repeats of one MCU, the exit that this implies for each
// later slice up to the end of the repeats. For others, `known`. Every thread of the block must call it.
__device__ __noinline__ Cursor leap(Slice slice, bool has_walked, Pace own, Cursor known) {
  __shared__ int leader, last;
  __shared__ int pace[2];
  const int thread = threadIdx.x;
  if (thread == 0) leader = last = SEARCH_THREADS;
  __syncthreads();  // before the atomics
  if (has_walked) atomicMin(&leader, thread);
  __syncthreads();  // the leader is known
  if (thread == leader) pace[0] = own.end, pace[1] = own.length;
  __syncthreads();  // and its pace
  const int end = pace[0] - (thread - leader) * SLICE_BITS, length = pace[1];
  const bool follows = thread > leader;
  bool repeats = follows && length && length <= SLICE_BITS && slice.bits == SLICE_BITS;
  for (int word = 0; repeats && word <= SLICE_WORDS; word++)
    repeats = slice.stream.words[word] == slice.stream.at(32 * word - length);
  if (follows && !repeats) atomicMin(&last, thread);
  __syncthreads();  // the end of the repeats is known
  if (!follows || thread >= last) return known;
  return slice.walk(Cursor::make(SLICE_BITS - (SLICE_BITS - end) % length, 0, 0), Pace{}).exit;
}

extern "C" __global__ void __launch_bounds__(SEARCH_THREADS)
find_mcus(const u32* scans, const Jpeg* jpegs, const Tables* tables, const Task* tasks, u64* mailboxes,
          Start* starts, Verdict* verdicts) {
  __shared__ Strides strides;
  __shared__ u32 words[STAGED_WORDS];
  __shared__ u16 exits[SEARCH_THREADS];
  __shared__ u64 received;
  const Task task = tasks[blockIdx.x];
  const Jpeg& jpeg = jpegs[task.image];
  Verdict& verdict = verdicts[task.image];
  u64* const mailbox = mailboxes + 2 * blockIdx.x;
  const int thread = threadIdx.x, scan_bytes = verdict.scan_bytes;
  if (task.part * TILE_BYTES >= scan_bytes) {  // tiles were counted before unstuffing
    if (scan_bytes == 0) verdict.broken = 1;
    return;
  }

  const int first_word = task.part * TILE_BYTES / 4 - LEAD_IN * SLICE_WORDS;
  const u32* scan = scans + jpeg.file / 4;
  for (int i = thread; i < STAGED_WORDS; i += SEARCH_THREADS)
    words[i] = u32(first_word + i) < u32(scan_bytes + 3) / 4 ? scan[first_word + i] : 0;
  load(strides, tables[task.image].strides);
  __syncthreads();  // words and strides are loaded

  const int origin = first_word * 32 + thread * SLICE_BITS;
  Slice slice = {strides, tables[task.image].codes, {words + thread * SLICE_WORDS},
                 origin < 0 ? 0 : clamp(scan_bytes * 8 - origin, 0, SLICE_BITS),
                 luma_blocks(jpeg), mcu_blocks(jpeg)};
  Memory memory;
  Walk walk = {Cursor::make(0, origin > 0 ? thread % slice.blocks : 0, 0)};  // neighbours guess different blocks
  bool stale = true;  // the walk's entry has changed since its exit was found
  // Returns how many rounds of walking it took, at most `limit`. Threads up to `leader` keep their entries.
  const auto settle = [&](int leader, int limit, int first_leap) {
    for (int rounds = 0;;) {
      bool done = stale && memory.recall(walk);
      if (!__syncthreads_or(done)) {  // the vote also ends the reads of `exits`
        if (rounds == limit || !__syncthreads_or(stale)) return rounds;
        rounds++;
        Pace pace;
        if (stale) memory.add(walk = slice.walk(walk.entry, pace));
        done = stale;
        if (rounds >= first_leap) {
          const Cursor guess = leap(slice, stale, pace, walk.exit);
          if (guess.packed != walk.exit.packed) {  // only a walk or a memory can confirm it
            exits[thread] = guess.packed;
            stale = true;
            done = false;
          }
        }
      }
      if (done) exits[thread] = walk.exit.packed;
      stale &= !done;
      __syncthreads();  // all exits are written
      if (thread > leader && slice.bits && exits[thread - 1] != walk.entry.packed) {
        walk.entry = {exits[thread - 1]};
        stale = true;
      }
    }
  };
  settle(0, ROUNDS_ALONE, FIRST_LEAP_ALONE);

  if (thread == 0) received = task.part ? receive(mailbox - 2) : 0;
  __syncthreads();  // the handover has come
  const Handover handover = {received};
  if (thread < LEAD_IN) {
    walk.mcus = 0;
    stale = false;
  } else if (thread == LEAD_IN && walk.entry.packed != handover.exit().packed) {
    walk.entry = handover.exit();
    stale = true;
  }
  const int rounds = handover.rounds() + settle(LEAD_IN, SERIAL_ROUNDS - handover.rounds(), 1);
  int tile_mcus;
  const int before = handover.mcus() + exclusive_sum<SEARCH_THREADS>(walk.mcus, tile_mcus);
  if (thread == 0) {
    const int so_far = handover.mcus() + tile_mcus;
    post(mailbox, Handover::make({exits[SEARCH_THREADS - 1]}, rounds, so_far).packed);
    const bool last_tile = (task.part + 1) * TILE_BYTES >= scan_bytes;
    if (rounds >= SERIAL_ROUNDS || (last_tile && so_far < jpeg.mcus)) verdict.broken = 1;
    if (task.part == 0) starts[jpeg.starts] = {};
  }

  Recorder recorder = {starts + jpeg.starts, jpeg.mcus, jpeg.restart_interval, u32(origin), u32(scan_bytes * 8), before};
  if (thread >= LEAD_IN) slice.walk(walk.entry, recorder);
  if (recorder.broken) verdict.broken = 1;
  if (recorder.has_anomaly()) verdict.has_anomaly = 1;

  u64 tile_sums;
  const u64 earlier_sums = exclusive_sum<SEARCH_THREADS>(recorder.sums, tile_sums);
  if (thread == 0) {
    received = task.part ? receive(mailbox - 1) : 0;
    post(mailbox + 1, received + tile_sums);
  }
  __syncthreads();  // the earlier tiles' sums have come
  for (int mcu = before + 1; mcu <= min(before + walk.mcus, jpeg.mcus); mcu++)
    recorder.starts[mcu].dc += received + earlier_sums;
}
