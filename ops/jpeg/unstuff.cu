// Turn each file's scan into a plain stream of 32-bit words, so that the Huffman loops test no byte.
//
//   FF 00       becomes FF
//   FF D0..D7   (restart) becomes FF FF, which is no valid code; `starts` gets the position after it
//   FF other    ends the scan, and must be the end-of-image marker
//
// A block takes one piece of one file, and a thread 16 bytes of it. Each block posts what it keeps and adds
// up the posts of the file's earlier pieces to learn where it writes. The output is never longer than
// the file, and stands at the same offset in `scans`.

#include "jpeg.cuh"

constexpr int UNSTUFF_THREADS = 512;
constexpr int PIECE_BYTES = UNSTUFF_THREADS * 16;

constexpr int RESTART_0 = 0xD0;
constexpr int END_OF_IMAGE = 0xD9;

// What a piece keeps: bytes in the low 16 bits, restart markers in the next 16, then whether the scan ends.
struct Tally {
  u64 packed;

  __device__ u32 bytes() const { return packed & 0xFFFF; }
  __device__ u32 restarts() const { return packed >> 16 & 0xFFFF; }
  __device__ bool ends() const { return packed >> 32; }
};

// A mask of those of the 16 bytes from `at` that lie before `limit`.
__device__ inline u32 bytes_before(int limit, int at) { return (1u << clamp(limit - at, 0, 16)) - 1; }

extern "C" __global__ void __launch_bounds__(UNSTUFF_THREADS)
unstuff(const u8* files, const Jpeg* jpegs, const Task* tasks, u64* mailboxes, u8* scans, Start* starts,
        Verdict* verdicts) {
  __shared__ u32 staged[PIECE_BYTES / 4 + 1];
  __shared__ int end;
  __shared__ u32 earlier_bytes, earlier_restarts, ended_earlier;
  const Task task = tasks[blockIdx.x];
  const Jpeg& jpeg = jpegs[task.image];
  const u8* file = files + jpeg.file;
  const int thread = threadIdx.x, length = jpeg.length;
  const int at = jpeg.scan / 16 * 16 + task.part * PIECE_BYTES + thread * 16;
  if (thread == 0) {
    end = length;
    earlier_bytes = earlier_restarts = ended_earlier = 0;
  }
  __syncthreads();  // before the atomics

  // Classify each byte that follows an FF.
  const uint4 loaded = at < length ? *(const uint4*)(file + at) : uint4{};
  const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
  u32 escapes = at < length && file[at - 1] == 0xFF;
#pragma unroll
  for (int i = 0; i < 16; i++) escapes |= u32((words[i / 4] >> i % 4 * 8 & 0xFF) == 0xFF) << (i + 1);
  u32 keep = ~bytes_before(jpeg.scan, at), restarts = 0;
  escapes &= ~bytes_before(jpeg.scan + 1, at) & bytes_before(length, at);
  for (; escapes; escapes &= escapes - 1) {
    const int i = __ffs(escapes) - 1, code = file[at + i];
    if (code == 0) keep &= ~(1u << i);
    else if (code / 8 == RESTART_0 / 8) restarts |= 1u << i;
    else atomicMin(&end, at + i);
  }
  __syncthreads();  // `end` is the closing marker's second byte, if this piece has it
  keep &= bytes_before(end, at);
  restarts &= keep;

  u32 kept;
  const Tally before = {exclusive_sum<UNSTUFF_THREADS>(u32(__popc(keep) | __popc(restarts) << 16), kept)};
  const Tally piece = {kept | u64(end < length) << 32};
  if (thread == 0) post(mailboxes + blockIdx.x, piece.packed);
  for (int back = thread + 1; back <= task.part; back += UNSTUFF_THREADS) {
    const Tally other = {receive(mailboxes + blockIdx.x - back)};
    atomicAdd(&earlier_bytes, other.bytes());
    if (other.restarts()) atomicAdd(&earlier_restarts, other.restarts());
    if (other.ends()) atomicAdd(&ended_earlier, 1u);
  }
  __syncthreads();  // the sums are complete
  if (ended_earlier) return;  // what follows the image, such as a preview, is not ours

  // Marker n must count n modulo 8, and stands before MCU (n + 1) * restart_interval.
  Verdict& verdict = verdicts[task.image];
  const u32 promised = jpeg.restart_interval ? (jpeg.mcus - 1) / jpeg.restart_interval : 0;
  for (u32 rest = restarts, n = earlier_restarts + before.restarts(); rest; rest &= rest - 1, n++) {
    const int i = __ffs(rest) - 1;
    const u32 after = earlier_bytes + before.bytes() + __popc(keep & bytes_before(i + 1, 0));
    if (n >= promised || file[at + i] != RESTART_0 + n % 8) verdict.broken = 1;
    else starts[jpeg.starts + (n + 1) * jpeg.restart_interval].bit = after * 8;
  }
  if (thread == 0 && piece.ends() && file[end] == END_OF_IMAGE && earlier_restarts + piece.restarts() == promised)
    verdict.scan_bytes = earlier_bytes + piece.bytes() - 1;  // less the marker's FF

  // Gather the bytes at their places within words (`^ 3` puts a word's first byte highest), then write
  // whole words. The first and last word may be shared with a neighbouring piece.
  const u32 first = earlier_bytes % 4, last = first + piece.bytes();
  u32 place = first + before.bytes();
#pragma unroll
  for (int i = 0; i < 16; i++)
    if (keep >> i & 1) ((u8*)staged)[place++ ^ 3] = restarts >> i & 1 ? 0xFF : words[i / 4] >> i % 4 * 8;
  __syncthreads();  // all bytes are staged
  u8* out = scans + jpeg.file + earlier_bytes - first;
  for (u32 word = thread * 4; word < last; word += UNSTUFF_THREADS * 4) {
    if (word >= first && word + 4 <= last) *(u32*)(out + word) = staged[word / 4];
    else for (u32 i = max(word, first); i < min(word + 4, last); i++) out[i ^ 3] = ((u8*)staged)[i ^ 3];
  }
}
