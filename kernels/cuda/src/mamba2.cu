// Mamba-2: scan.cuh, with C, B and x as q, k and v, dt as the rate, and exp(dt a) as the decay.
#include "scan.cuh"

KERNEL_WITH_ROOM(3) mamba2(SCAN_PARAMETERS, const float* a, const float* d) {
  scan<false>(SCAN_ARGUMENTS, rates, rate_stride, a, d, 0);
}
