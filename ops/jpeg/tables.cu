// Expand each image's Huffman tables into lookup tables.
//
// blockIdx.x picks the image and blockIdx.y the table. The host has checked that the table lies inside
// the file, has at most 256 symbols, and leaves the all-ones code free.

#include "huffman.cuh"

constexpr int TABLE_THREADS = 256;

// The entry of Strides for all windows that share the first `known` bits of `window16`, and begin with `first`.
__device__ inline u32 stride_entry(const Codes& codes, int kind, Step first, int window16, int known) {
  if (kind == DC) return Strides::single(first, kind);
  int bits = first.bits(), advance = Strides::advance_of(first);
  while (advance < Strides::ENDS_BLOCK && bits < known) {
    const Step next = codes.search(window16 << bits & 0xFFFF, kind);
    const bool revealed = next.valid() && bits + next.bits() - next.value_bits() <= known;
    if (!revealed || (advance + Strides::advance_of(next)) & Strides::OVERRUNS) break;
    bits += next.bits();
    advance += Strides::advance_of(next);
  }
  return Strides::entry(first, bits, advance);
}

extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
build_tables(const u8* files, const Jpeg* jpegs, Tables* tables) {
  __shared__ Codes codes;
  const Jpeg& jpeg = jpegs[blockIdx.x];
  const int table = blockIdx.y, thread = threadIdx.x;
  if (!jpeg.huffman[table]) return;

  const u8* counts = files + jpeg.file + jpeg.huffman[table];
  int code = 0, symbols = 0;
  for (int n = 0; n < 16; n++) {
    if (thread == n) {
      codes.base[n] = symbols - code;
      codes.limit[n] = (code + counts[n]) << (15 - n);
    }
    code = (code + counts[n]) * 2;
    symbols += counts[n];
  }
  codes.symbols[thread] = thread < symbols ? counts[16 + thread] : 0;
  __syncthreads();  // the codes are complete

  Tables& out = tables[blockIdx.x];
  if (thread < int(sizeof(Codes) / sizeof(u32))) ((u32*)&out.codes[table])[thread] = ((u32*)&codes)[thread];
  for (int i = thread; i < LOOKUP_ENTRIES; i += TABLE_THREADS) {
    const int known = i < MEDIUM_ENTRIES ? 9 : i < LONG_ENTRIES ? 12 : 16;
    const int window16 = known == 9    ? i << 7
                         : known == 12 ? MEDIUM_CODES + ((i - MEDIUM_ENTRIES) << 4)
                                       : LONG_CODES + i - LONG_ENTRIES;
    const Step step = codes.search(window16, table & AC);
    const bool revealed = step.valid() && step.bits() - step.value_bits() <= known;
    out.steps.entries[table][i] = revealed ? step.packed : 0;
    out.strides.entries[table][i] = revealed ? stride_entry(codes, table & AC, step, window16, known) : 0;
  }
}
