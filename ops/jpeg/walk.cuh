// Walking through a slice of a scan without decoding values, to learn where its MCUs start.

#include "huffman.cuh"

// A decoder's place: bits past the start of a slice, block within the MCU, and position along the zigzag.
struct Cursor {
  u32 packed;

  __device__ static Cursor make(int bit, int block, int zigzag) { return {u32(bit << 9 | block << 6 | zigzag)}; }

  __device__ int bit() const { return packed >> 9; }
  __device__ int block() const { return packed >> 6 & 7; }
  __device__ int zigzag() const { return packed & 63; }
};

struct Walk {
  Cursor entry, exit;  // the exit counts from the next slice's start
  int mcus;  // that end in the slice
};

// What `unstuff` leaves of a restart marker at `bit`: ones up to the byte's end, and 16 more.
__device__ inline int restart_bits(u32 bit) { return -bit % 8 + 16; }

struct Slice {
  const Strides& strides;
  const Codes* codes;
  StagedBits stream;
  int bits;
  int luma_blocks, blocks;

  // Read every symbol that starts in the slice.
  template <class Visitor>
  __device__ Walk walk(Cursor entry, Visitor&& visitor) {
    int bit = entry.bit(), block = entry.block(), zigzag = entry.zigzag(), mcus = 0;
    while (bit < bits) {
      const int table = (block < luma_blocks ? 0 : CHROMA) + (zigzag ? AC : DC);
      const u32 window = stream.at(bit);
      u32 found = strides.entries[table][lookup_index(window)];
      if (!found) {
        const Step step = codes[table].search(window >> 16, table & AC);
        if (!step.valid()) {  // in a sound scan this is a restart marker
          bit += restart_bits(bit);
          visitor.restart(block == 0 && zigzag == 0, mcus, bit);
          block = zigzag = 0;
          continue;
        }
        found = Strides::single(step, table & AC);
      }
      if (zigzag == 0) visitor.dc(max(block - luma_blocks + 1, 0), Strides::dc_step(found).value(window));
      // A stride must cross neither the block's end nor the slice's: all walks have to leave at the same symbol.
      const bool fits = !(__dp4a(found, Strides::OF_STRIDE << 8, u32(zigzag)) & Strides::OVERRUNS) && bit < bits - 32;
      const u32 weights = fits ? Strides::OF_STRIDE : Strides::OF_SYMBOL;
      bit = __dp4a(found, weights, u32(bit));
      zigzag = __dp4a(found, weights << 8, u32(zigzag));
      visitor.advance(zigzag);
      block += zigzag >= 64;
      zigzag = zigzag >= 64 ? 0 : zigzag;
      if (block == blocks) {
        block = 0;
        visitor.mcu(++mcus, stream, bit);
      }
    }
    return {entry, Cursor::make(bit - bits, block, zigzag), mcus};
  }
};

// Checks a slice, and writes the start after each MCU that ends in it.
// `unstuff` has already written where each restart interval must begin.
struct Recorder {
  Start* starts;
  int mcus, restart_interval;
  u32 origin, scan_bits;
  int before;  // MCUs that end in earlier slices
  u64 sums = 0;
  int broken = 0;
  // The smallest `zigzag - 65` so far, unsigned. It is below 63 once a run has passed its block's end.
  u32 min_overrun = ~0u;
  bool has_spare_bytes = false;

  __device__ bool has_anomaly() const { return has_spare_bytes || min_overrun < Strides::ENDS_BLOCK - 65; }

  __device__ void advance(int zigzag) { min_overrun = min(min_overrun, u32(zigzag - 65)); }

  __device__ bool restarts_at(int mcu, u32 bit) const {
    return restart_interval && mcu && mcu % restart_interval == 0 && starts[mcu].bit == origin + bit;
  }

  __device__ void dc(int component, int difference) { sums += dc_sum(component, difference); }

  __device__ void mcu(int finished, StagedBits stream, u32 end) {
    const int next = before + finished;
    if (next > mcus) return;  // libjpeg ignores spare data too
    broken |= origin + end > scan_bits;
    has_spare_bytes |= next == mcus && origin + end + 8 <= scan_bits;
    u32 bit = end;
    if (restart_interval && next % restart_interval == 0 && next < mcus) {
      bit += restart_bits(bit);
      broken |= stream.at(end) >> 16 != 0xFFFF || !restarts_at(next, bit);
    }
    starts[next] = {sums, origin + bit, 0};
  }

  __device__ void restart(bool between_mcus, int finished, u32 bit) {
    broken |= before + finished < mcus && !(between_mcus && restarts_at(before + finished, bit));
  }
};
