// The gated delta rule: scan.cuh, with q and k scaled to length 1 and beta as the rate.
#include "scan.cuh"

KERNEL_WITH_ROOM(3) delta_rule(SCAN_PARAMETERS, const float* log_decay, i64 log_stride, float epsilon) {
  scan<true>(SCAN_ARGUMENTS, log_decay, log_stride, nullptr, nullptr, epsilon);
}
