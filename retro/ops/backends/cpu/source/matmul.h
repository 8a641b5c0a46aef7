// A cache-blocked GEMM for large matrices. Casting, transposing, adding the bias and summing the
// bias's gradient are fused in, as each would otherwise be another pass through memory.
#pragma once

#include "microkernel.h"

// The microkernel's tile of accumulators is MR x NR, and takes three quarters of the registers.
constexpr int MR = 6, NR_VECTORS = VECTOR_BITS == 512 ? 4 : 2;
constexpr Index NR = NR_VECTORS * LANES;  // a multiple of PACKED
constexpr Index BLOCK_M = 576, BLOCK_N = 256, BLOCK_K = 128, ROWS_PER_PASS = 96;

// A panel of an operand: `count` rows of the left one or columns of the right one from `first`, by
// `depth` steps of k from `start`. A line is a contiguous run of it in memory.
struct Panel {
  Tensor tensor;  // whose last dimension is contiguous
  bool is_depth_last;
  Index first, count, start, depth;

  Index lines() const { return is_depth_last ? count : depth; }
  Index length() const { return is_depth_last ? depth : count; }
  Index at(Index line) const {
    return is_depth_last ? tensor.at(first + line, start) : tensor.at(start + line, first);
  }

  // Reads PACKED lines as floats, padded with zeros to the width `wide`.
  void read_into(Matrix to, Index from, Index wide) const {
    for (Index i = 0; i < PACKED; i++) {
      const Index size = from + i < lines() ? length() : 0;
      if (size) read(tensor, at(from + i), size, to[i]);
      if (size < wide) clear(to[i] + size, wide - size);
    }
  }

  // Packs a panel whose first dimension is k, padded to [deep, wide]. It passes each vector to
  // `put(k_step, column, packed)`.
  template <class Layout, class Put>
  INLINE void pack_k_major(Index deep, Index wide, Put put) const {
    dispatch_dtype(tensor, at(0), [=, pitch = tensor.stride[0], depth = depth,
                                   count = count](auto* from) {
      for (Index line = 0; line < deep; line += Layout::K_PACK) {
        const auto *first = from + line * pitch, *second = first + pitch;
        Index j = 0;
        for (; line + 1 < depth && j + LANES <= count; j += LANES)
          put(line / Layout::K_PACK, j, Layout::interleave(load(first + j), load(second + j)));
        for (; j < wide; j += LANES)
          put(line / Layout::K_PACK, j,
              Layout::interleave(load(first + j, line < depth ? count - j : 0),
                           load(second + j, line + 1 < depth ? count - j : 0)));
      }
    });
  }
};

// Prefetches the next panel while this one is multiplied, a little at each of `steps` calls.
class Prefetcher {
  const char* line = nullptr;
  Index lines = 0, pitch = 0, bytes = 0, byte = 0, each = 0;

 public:
  Prefetcher(const Panel& panel, Index steps) {
    if (panel.count <= 0 || panel.depth <= 0) return;
    const Index size = panel.tensor.bytes();
    line = panel.tensor.data + panel.at(0) * size;
    lines = panel.lines(), pitch = panel.tensor.stride[0] * size, bytes = panel.length() * size;
    each = ceil_div(lines * ceil_div(bytes, 64), steps);
  }

  INLINE void step() {
    for (Index n = 0; n < each && lines; n++) {
      __builtin_prefetch(line + byte, 0, 2);
      if ((byte += 64) >= bytes) byte = 0, line += pitch, lines--;
    }
  }
};

// Computes one BLOCK_M x BLOCK_N block of the result at a time, and owns the scratch memory for it.
template <class Layout>
class BlockMatmul {
  static constexpr Index DEPTH = BLOCK_K * Layout::K_PACK;
  Scratch floats{PACKED, DEPTH}, partial{BLOCK_M, BLOCK_N};
  Scratch left_rows{BLOCK_M, BLOCK_K}, left_columns{BLOCK_K, BLOCK_M};
  Buffer right{BLOCK_K * BLOCK_N}, biases{BLOCK_N}, row_sums{BLOCK_M};

  // The right operand is packed in strips of NR columns. Returns the strip that holds `column`,
  // starting from that column.
  static Matrix strip(float* right, size_t column) {
    return {right + column / NR * NR * BLOCK_K + column % NR, NR};
  }

  Matrix pack_left(const Panel& a, bool sums_rows) {
    const Index deep = round_up(a.depth, PACKED);
    const Tensor& x = a.tensor;
    if (!a.is_depth_last) {
      const Floats ones = Layout::interleave(splat(1), splat(1));
      auto put = [=, to = Matrix(left_columns), sums = +row_sums](Index k, Index i, Floats packed) {
        store(to[k] + i, packed);
        if (sums_rows) store(sums + i, Layout::dot_add(load(sums + i), packed, ones));
      };
      a.pack_k_major<Layout>(deep, a.count, put);
      return left_columns.transposed();
    }
    if (x.type == Layout::TYPE && deep == a.depth && a.count % MR == 0 &&
        x.stride[0] % Layout::K_PACK == 0)  // it is already in the packed layout
      return {reinterpret_cast<float*>(x.data + a.at(0) * 4 / Layout::K_PACK),
              x.stride[0] / Layout::K_PACK};
    for (Index line = 0; line < a.count; line += PACKED) {
      a.read_into(floats, line, deep);
      pack_rows<Layout>(floats, left_rows.from(line, 0), PACKED, deep);
    }
    return left_rows;
  }

  void pack_right(const Panel& b) {
    const Index deep = round_up(b.depth, PACKED), wide = round_up(b.count, NR);
    if (!b.is_depth_last)
      return b.pack_k_major<Layout>(deep, wide, [to = +right](Index k, Index j, Floats packed) {
        store(strip(to, j)[k], packed);
      });
    for (Index line = 0; line < wide; line += PACKED) {
      b.read_into(floats, line, deep);
      pack_transposed<Layout>(floats, strip(right, line), PACKED, deep);
    }
  }

  // Adds one slice of k to the tile at (i, j). After the last slice, writes the tile to `result`.
  __attribute__((noinline)) void compute_tile(Matrix left, const Panel& a, const Panel& b, Index i,
                                         Index j, const Tensor& result, bool is_last) {
    Floats sums[MR][NR_VECTORS];
    const Matrix kept = partial.from(i, j), from = a.start ? kept : Matrix{biases + j, 0};
    auto each = [&](auto use) ALWAYS_INLINE {
      UNROLLED for (int r = 0; r < MR; r++)
        UNROLLED for (int v = 0; v < NR_VECTORS; v++) use(sums[r][v], r, v * LANES);
    };
    each([&](Floats& sum, int r, int c) ALWAYS_INLINE { sum = load(from[r] + c); });
    const Index place = result.at(a.first + i, b.first + j), pitch = result.stride[0];
    for (Index r = 0, size = result.bytes(); is_last && r < MR; r++)
      for (Index byte = 0; byte < NR * size; byte += 64)
        __builtin_prefetch(result.data + (place + r * pitch) * size + byte, 1, 2);
    microkernel<Layout>(sums, left.from(i, 0), strip(right, j), ceil_div(a.depth, Layout::K_PACK));
    if (is_last && i + MR <= a.count && j + NR <= b.count)
      return dispatch_dtype(result, place, [&](auto* to) ALWAYS_INLINE {
        each([&](Floats& sum, int r, int c) ALWAYS_INLINE { store(to + r * pitch + c, sum); });
      });
    each([&](Floats& sum, int r, int c) ALWAYS_INLINE { store(kept[r] + c, sum); });
    for (Index r = 0; is_last && r < min(MR, a.count - i); r++)
      write(result, place + r * pitch, min(NR, b.count - j), kept[r]);
  }

 public:
  // Computes a block from `a` and `b`, which span all of k. `next_a` and `next_b` are the next
  // block's panels, to prefetch.
  void compute(Panel a, Panel b, Panel next_a, Panel next_b, Tensor bias, Tensor result,
               Tensor sums) {
    const Index depth = a.depth;
    const Index tiles = ceil_div(a.count, MR) * ceil_div(b.count, NR);
    const bool sums_rows = sums && b.first == 0;
    clear(biases, BLOCK_N);
    clear(row_sums, BLOCK_M);
    if (bias) read(bias, bias.at(b.first), b.count, biases);
    const Index each = a.is_depth_last ? DEPTH : DEPTH / 2;  // to keep the packed copy in cache
    auto k_slice = [=](Panel panel, Index start) {
      return panel.start = start, panel.depth = min(each, depth - start), panel;
    };
    for (Index start = 0; start < depth; start += each) {
      const bool is_last = start + each >= depth;
      a = k_slice(a, start), b = k_slice(b, start);
      const Matrix left = pack_left(a, sums_rows);
      pack_right(b);
      Prefetcher prefetch_a(is_last ? k_slice(next_a, 0) : k_slice(a, start + each), tiles);
      Prefetcher prefetch_b(is_last ? k_slice(next_b, 0) : k_slice(b, start + each), tiles);
      for (Index top = 0; top < a.count; top += ROWS_PER_PASS)
        for (Index j = 0; j < b.count; j += NR)
          for (Index i = top; i < min(top + ROWS_PER_PASS, a.count); i += MR) {
            prefetch_a.step();
            prefetch_b.step();
            compute_tile(left, a, b, i, j, result, is_last);
          }
    }
    if (sums_rows) write(sums, a.first, a.count, row_sums);
  }
};

// Multiplies `a` [rows, depth] by the transpose of `b` [columns, depth], in the precision `type`.
// With `transpose_a` or `transpose_b`, that operand is stored with its depth first. If
// `transpose_a`, any `sums` [rows] receive the sums of the rows of `a`, which are a bias's
// gradient.
inline void matmul(Tensor a, bool transpose_a, Tensor b, bool transpose_b, Tensor bias,
                   Type type, Tensor result, Tensor sums) {
  const Index rows = result.size[0], columns = result.size[1], depth = a.size[!transpose_a];
  const Index blocks_n = ceil_div(columns, BLOCK_N);
  const Index width = round_up(ceil_div(columns, blocks_n), NR);
  // Give every thread the same number of blocks, unless the blocks would get too small to repay
  // their packing.
  Index blocks_m = ceil_div(rows, transpose_a ? BLOCK_M / 2 : BLOCK_M);
  while (blocks_m * blocks_n % threads && blocks_m * blocks_n < 8 * threads && rows / blocks_m > 64)
    blocks_m++;
  const Index height = round_up(ceil_div(rows, blocks_m), MR);
  auto left = [&](Index block) {
    const Index first = block / blocks_n * height;
    return Panel{a, !transpose_a, first, min(height, rows - first), 0, depth};
  };
  auto right = [&](Index block) {
    const Index first = block % blocks_n * width;
    return Panel{b, !transpose_b, first, min(width, columns - first), 0, depth};
  };
  parallel_for_dynamic(blocks_m * blocks_n, rows * columns * depth / 64, [&](Index n) {
    dispatch_layout(type, [&](auto layout) {
      static thread_local BlockMatmul<decltype(layout)> block;  // reused, to avoid page faults
      if (left(n).count > 0 && right(n).count > 0)
        block.compute(left(n), right(n), left(n + 1), right(n + 1), bias, result, sums);
    });
  });
}
