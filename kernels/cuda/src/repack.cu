// Reorders rows from the file's layout into the tiles of tiles.cuh, for any type.
//
// Threads  One block to each chunk of each tile; a thread writes 2 bytes at a time.
#include "common.cuh"

KERNEL repack(u16* __restrict__ tiles, const u8* __restrict__ source, i64 rows, i64 row_bytes, int chunks, int chunk_bytes) {
  start_kernel();
  const i64 tile = blockIdx.x / chunks, chunk = blockIdx.x % chunks;
  for (int at = 2 * threadIdx.x; at < 32 * chunk_bytes; at += 2 * THREADS) {
    const int unit = at < chunk_bytes / 16 * 512 ? 16 : at < chunk_bytes / 4 * 128 ? 4 : 2;
    const i64 row = 32 * tile + at / unit % 32, byte = chunk * chunk_bytes + at / (32 * unit) * unit + at % unit;
    const u32 low = row < rows && byte < row_bytes ? source[row * row_bytes + byte] : 0;
    const u32 high = row < rows && byte + 1 < row_bytes ? source[row * row_bytes + byte + 1] : 0;
    tiles[((i64)blockIdx.x * 32 * chunk_bytes + at) / 2] = low | high << 8;
  }
}
