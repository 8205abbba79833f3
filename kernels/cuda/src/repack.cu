// Reorders rows into the tiles of tiles.cuh, for any type.
//
// Threads  One block to each chunk of each tile of each matrix; a thread writes 2 bytes at a time.
// Source   Rows as in the file, `pitch` bytes apart. Or with `places`, the CPU's tiles of `lanes` rows, whose
//          blocks have `block_bytes`: `byte_places` in kernels/cpu/tiles.py describes them.
#include "common.cuh"

KERNEL repack(u8* __restrict__ target, i64 target_stride, const u8* __restrict__ source, i64 source_stride, int rows,
              int row_bytes, int chunks, int chunk_bytes, int pitch, const int* __restrict__ places, int lanes,
              int block_bytes) {
  start_kernel();
  const int per_matrix = (rows + 31) / 32 * chunks, matrix = blockIdx.x / per_matrix, own = blockIdx.x % per_matrix;
  const int tile = own / chunks, chunk = own % chunks;
  u16* out = (u16*)(target + matrix * target_stride + (i64)own * 32 * chunk_bytes);
  source += matrix * source_stride;
  const auto read = [&](int row, int byte) -> u32 {
    if (row >= rows || byte >= row_bytes) return 0;
    if (!places) return source[(i64)row * pitch + byte];
    const int lane = row & (lanes - 1), inside = byte % block_bytes, step = places[2 * inside + 1];
    return step ? source[(i64)(row - lane) * pitch + (byte - inside) * lanes + places[2 * inside] + lane * step] : 0;
  };
  for (int at = 2 * threadIdx.x; at < 32 * chunk_bytes; at += 2 * THREADS) {
    const int shift = at < chunk_bytes / 16 * 512 ? 4 : at < chunk_bytes / 4 * 128 ? 2 : 1, unit = 1 << shift;
    const int row = 32 * tile + (at >> shift) % 32, byte = chunk * chunk_bytes + (at >> shift) / 32 * unit + (at & (unit - 1));
    out[at / 2] = read(row, byte) | read(row, byte + 1) << 8;
  }
}
