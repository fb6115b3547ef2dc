// One image of a ragged batch of RGBX pixels. `Ragged.pictures` in ragged.py makes these records.

#include "common.cuh"

struct Picture {
  i64 origin;
  i64 row_stride;
  i64 column_stride;
  i64 height;
  i64 width;

  __device__ i64 at(int y, int x) const { return origin + y * row_stride + x * column_stride; }
};
