// The JPEG kernels, in the order of their launches. They compile as one module.

#include "tables.cu"
#include "unstuff.cu"
#include "search.cu"
#include "blocks.cu"
#include "colour.cu"
