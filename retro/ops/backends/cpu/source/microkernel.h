// The GEMM microkernel that matmul, linear and attention share, and the packing of its operands.
// Each 32-bit lane of a packed operand holds K_PACK values that are adjacent along k, the summed
// dimension: one fp32 value, or two bf16 values where the processor has AVX512-BF16 (the VNNI
// layout). In all three kernels, `tall`, `wide` and `deep` are sizes rounded up to whole tiles.
#pragma once

#include "runtime.h"

struct Fp32Layout {
  static constexpr Index K_PACK = 1;
  static constexpr Type TYPE = FLOAT;
  static INLINE Floats dot_add(Floats sum, Floats a, Floats b) { return fmadd(a, b, sum); }

  template <class T>
  static INLINE Floats load_packed(const T* from, Index count) { return load(from, count); }

  // Both pack K_PACK vectors of floats into one. `pack_adjacent` takes vectors that follow each
  // other in a row, and `interleave` takes the same lanes of two rows.
  static INLINE Floats pack_adjacent(const float* from) { return load(from); }
  static INLINE Floats interleave(Floats first, Floats) { return first; }
};

#ifdef __AVX512BF16__
struct Bf16VnniLayout {
  static constexpr Index K_PACK = 2;
  static constexpr Type TYPE = BFLOAT;
  static INLINE Floats dot_add(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  static INLINE Floats load_packed(const BFloat* from, Index count) {
    if (__builtin_expect(count >= 2 * LANES, 1)) return load_as<Floats>(from);
    return Floats(_mm512_maskz_loadu_epi16((1u << count) - 1, from));
  }

  static INLINE Floats pack_adjacent(const float* from) {
    return Floats(_mm512_cvtne2ps_pbh(load(from + LANES), load(from)));
  }

  static INLINE Floats interleave(Floats first, Floats second) {
    const auto halves = __m512i(_mm512_cvtne2ps_pbh(second, first));
    const Ints lane_by_lane = iota() | (iota() + LANES) << 16;
    return Floats(_mm512_permutexvar_epi16(__m512i(lane_by_lane), halves));
  }
};
#endif

// Calls `use` with the layout in which values of this dtype are multiplied.
template <class Use>
INLINE void dispatch_layout(Type type, Use use) {
#ifdef __AVX512BF16__
  if (type == BFLOAT) return use(Bf16VnniLayout{});
#endif
  use(Fp32Layout{});
}

// A strided view of floats, or of packed lanes.
struct Matrix {
  float* data;
  Index row_stride, col_stride = 1;

  float* operator[](Index row) const { return data + row * row_stride; }
  Matrix from(Index row, Index column) const {
    return {(*this)[row] + column * col_stride, row_stride, col_stride};
  }
  Matrix transposed() const { return {data, col_stride, row_stride}; }
};

// A matrix that owns its memory. Its rows are an odd number of vectors apart, so that they do not
// map to the same cache sets.
struct Scratch : Matrix {
  Buffer buffer;
  Scratch(Index rows, Index columns)
      : Matrix{nullptr, (ceil_div(columns, LANES) | 1) * LANES}, buffer(rows * row_stride) {
    data = buffer;
  }
};

constexpr int TILE_ROWS = 4;

// Adds a [rows, k_steps] times b [k_steps, vectors * LANES] to `sums`, which stay in registers.
template <class Layout, int rows, int vectors>
INLINE void microkernel(Floats (&sums)[rows][vectors], Matrix a, Matrix b, Index k_steps) {
#pragma GCC unroll 4
  for (Index k = 0; k < k_steps; k++) {
    Floats right[vectors];
    UNROLLED for (int j = 0; j < vectors; j++) right[j] = in_register(load(b[k] + j * LANES));
    UNROLLED for (int i = 0; i < rows; i++) {
      const Floats left = Floats(Ints{} + load_as<int32_t>(a[i] + k * a.col_stride));
      UNROLLED for (int j = 0; j < vectors; j++)
        sums[i][j] = Layout::dot_add(sums[i][j], left, right[j]);
    }
  }
}

// Computes a strip of `gemm`'s columns that is `vectors` wide.
template <class Layout, int vectors>
__attribute__((noinline)) void gemm_strip(Matrix a, Matrix b, Matrix c, Index rows, Index k_steps,
                                              bool accumulate) {
  for (Index row = 0; row < rows; row += TILE_ROWS) {
    Floats sums[TILE_ROWS][vectors];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
      UNROLLED for (int j = 0; j < vectors; j++)
        sums[i][j] = accumulate ? load(c[row + i] + j * LANES) : Floats{};
    microkernel<Layout>(sums, a.from(row, 0), b, k_steps);
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
      UNROLLED for (int j = 0; j < vectors; j++) store(c[row + i] + j * LANES, sums[i][j]);
  }
}

// Multiplies a [rows, depth] by b [depth, columns] into c, or adds the product to c if
// `accumulate`. `depth` counts values before packing. `rows` and `columns` must be whole tiles and
// vectors. Only `a` may be a transposed view.
template <class Layout>
void gemm(Matrix a, Matrix b, Matrix c, Index rows, Index columns, Index depth, bool accumulate) {
  Index j = 0, k_steps = depth / Layout::K_PACK;
  constexpr int widest = VECTOR_BITS == 512 ? 4 : 3;  // as many as the registers can hold
  for (; j + widest * LANES <= columns && j + (widest + 1) * LANES != columns; j += widest * LANES)
    gemm_strip<Layout, widest>(a, b.from(0, j), c.from(0, j), rows, k_steps, accumulate);
  for (; j + 2 * LANES <= columns; j += 2 * LANES)
    gemm_strip<Layout, 2>(a, b.from(0, j), c.from(0, j), rows, k_steps, accumulate);
  if (j < columns) gemm_strip<Layout, 1>(a, b.from(0, j), c.from(0, j), rows, k_steps, accumulate);
}

// The three functions below pack floats [rows, columns], whose sizes are padded to multiples of
// this.
constexpr Index PACKED = 2 * LANES;

// Packs a left operand, [rows, columns / K_PACK]. It can work in place.
template <class Layout>
void pack_rows(Matrix from, Matrix to, Index rows, Index columns) {
  for (Index i = 0; i < rows; i++)
    for (Index j = 0; j < columns / Layout::K_PACK; j += LANES)
      store(to[i] + j, Layout::pack_adjacent(from[i] + j * Layout::K_PACK));
}

// Packs a right operand, [rows / K_PACK, columns]. Its transposed view is a left operand.
template <class Layout>
void pack_columns(Matrix from, Matrix to, Index rows, Index columns) {
  for (Index i = 0, last = Layout::K_PACK - 1; i < rows; i += Layout::K_PACK)
    for (Index j = 0; j < columns; j += LANES)
      store(to[i / Layout::K_PACK] + j,
            Layout::interleave(load(from[i] + j), load(from[i + last] + j)));
}

// Packs the transpose as a right operand, [columns / K_PACK, rows].
template <class Layout>
void pack_transposed(Matrix from, Matrix to, Index rows, Index columns) {
  for (Index i = 0; i < rows; i += LANES)
    for (Index j = 0; j < columns / Layout::K_PACK; j += LANES) {
      Floats square[LANES];
      UNROLLED for (int k = 0; k < LANES; k++)
        square[k] = Layout::pack_adjacent(from[i + k] + j * Layout::K_PACK);
      transpose(square);
      UNROLLED for (int k = 0; k < LANES; k++) store(to[j + k] + i, square[k]);
    }
}
