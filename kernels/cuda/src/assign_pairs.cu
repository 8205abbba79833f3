// Parts (token, expert) pairs between a cache of experts and the CPU, with a thread to each pair.
//
// Input    slot_of[expert] is its slot in the cache, or -1.
// Output   Either `choices`, the rows of graph/offload.py's ChosenExperts. Or `slots` for the matmuls, and `places` for
//          add_pairs.cu. A pair that is the CPU's multiplies slot 0, which keeps the launches fixed, and has no place.
#include "common.cuh"

KERNEL assign_pairs(float* choices, int* slots, int* places, const int* ids, const float* weights, const int* slot_of,
                    int pairs, int used, int experts) {
  start_kernel();
  const i64 pair = thread_in_grid();
  if (pair >= pairs) return;
  const int slot = slot_of[ids[pair]];
  if (choices) {
    float* own = choices + pair / used * used + pair;
    *(int*)own = ids[pair] + (slot < 0 ? 0 : experts), own[used] = weights[pair];
  } else {
    slots[pair] = max(slot, 0), places[pair] = slot < 0 ? -1 : (int)pair;
  }
}
