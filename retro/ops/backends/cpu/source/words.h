// Matrix products of words. A word is one float or, where the processor multiplies those, a pair
// of bf16 values that follow each other in the dimension that is summed.
#pragma once

#include "call.h"

struct Singles {
  static constexpr Index PER_WORD = 1;
  static constexpr Type TYPE = FLOAT;
  static INLINE Floats add_product(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }

  template <class T>
  static INLINE Floats words(const T* from, Index count) { return load(from, count); }

  // A vector of words from PER_WORD vectors: one after another, or lane by lane from two rows.
  static INLINE Floats in_order(const float* from) { return load(from); }
  static INLINE Floats across(Floats first, Floats) { return first; }
};

#ifdef __AVX512BF16__
struct Pairs {
  static constexpr Index PER_WORD = 2;
  static constexpr Type TYPE = BFLOAT;
  static INLINE Floats add_product(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  static INLINE Floats words(const BFloat* from, Index count) {
    if (__builtin_expect(count >= 2 * LANES, 1)) return bits_at<Floats>(from);
    return Floats(_mm512_maskz_loadu_epi16((1u << count) - 1, from));
  }

  static INLINE Floats in_order(const float* from) {
    return Floats(_mm512_cvtne2ps_pbh(load(from + LANES), load(from)));
  }

  static INLINE Floats across(Floats first, Floats second) {
    const auto halves = __m512i(_mm512_cvtne2ps_pbh(second, first));
    const Ints lane_by_lane = lane_numbers() | (lane_numbers() + LANES) << 16;
    return Floats(_mm512_permutexvar_epi16(__m512i(lane_by_lane), halves));
  }
};
#endif

// Calls `use` with the kind of word that suits values of this type.
template <class Use>
INLINE void with_words(Type type, Use use) {
#ifdef __AVX512BF16__
  if (type == BFLOAT) return use(Pairs{});
#endif
  use(Singles{});
}

// A view of floats or words.
struct Matrix {
  float* data;
  Index down, along = 1;  // its strides

  float* operator[](Index row) const { return data + row * down; }
  Matrix from(Index row, Index column) const { return {(*this)[row] + column * along, down, along}; }
  Matrix transposed() const { return {data, along, down}; }
};

// Room for a matrix. Its rows are an odd number of vectors apart, or they would evict each other.
struct Sheet : Matrix {
  Buffer buffer;
  Sheet(Index rows, Index columns)
      : Matrix{nullptr, (count_of(columns, LANES) | 1) * LANES}, buffer(rows * down) {
    data = buffer;
  }
};

constexpr int TILE_ROWS = 4;

template <class Word, int rows, int vectors>
INLINE void add_tile(Floats (&sums)[rows][vectors], Matrix a, Matrix b, Index words) {
#pragma GCC unroll 4
  for (Index k = 0; k < words; k++) {
    Floats right[vectors];
    UNROLLED for (int j = 0; j < vectors; j++) right[j] = in_register(load(b[k] + j * LANES));
    UNROLLED for (int i = 0; i < rows; i++) {
      const Floats left = Floats(Ints{} + bits_at<int32_t>(a[i] + k * a.along));
      UNROLLED for (int j = 0; j < vectors; j++)
        sums[i][j] = Word::add_product(sums[i][j], left, right[j]);
    }
  }
}

template <class Word, int vectors>
__attribute__((noinline)) void multiply_strip(Matrix a, Matrix b, Matrix c, Index rows, Index words,
                                              bool adds) {
  for (Index row = 0; row < rows; row += TILE_ROWS) {
    Floats sums[TILE_ROWS][vectors];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
      UNROLLED for (int j = 0; j < vectors; j++)
        sums[i][j] = adds ? load(c[row + i] + j * LANES) : Floats{};
    add_tile<Word>(sums, a.from(row, 0), b, words);
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
      UNROLLED for (int j = 0; j < vectors; j++) store(c[row + i] + j * LANES, sums[i][j]);
  }
}

// c [rows, columns] becomes, or `adds`, a [rows, depth] times b [depth, columns]. `depth` counts
// values, and the others are whole tiles and vectors. Only `a` may be transposed.
template <class Word>
void multiply(Matrix a, Matrix b, Matrix c, Index rows, Index columns, Index depth, bool adds) {
  Index j = 0, words = depth / Word::PER_WORD;
  constexpr int widest = VECTOR_BITS == 512 ? 4 : 3;  // for which there are registers
  for (; j + widest * LANES <= columns && j + (widest + 1) * LANES != columns; j += widest * LANES)
    multiply_strip<Word, widest>(a, b.from(0, j), c.from(0, j), rows, words, adds);
  for (; j + 2 * LANES <= columns; j += 2 * LANES)
    multiply_strip<Word, 2>(a, b.from(0, j), c.from(0, j), rows, words, adds);
  if (j < columns) multiply_strip<Word, 1>(a, b.from(0, j), c.from(0, j), rows, words, adds);
}

// The three ways to make words of floats [rows, columns]. Both sizes are multiples of this.
constexpr Index PACKED = 2 * LANES;

// -> [rows, columns / PER_WORD]: a left factor. It may overwrite its source.
template <class Word>
void pack_rows(Matrix from, Matrix to, Index rows, Index columns) {
  for (Index i = 0; i < rows; i++)
    for (Index j = 0; j < columns / Word::PER_WORD; j += LANES)
      store(to[i] + j, Word::in_order(from[i] + j * Word::PER_WORD));
}

// -> [rows / PER_WORD, columns]: a right factor or, transposed, a left one.
template <class Word>
void pack_columns(Matrix from, Matrix to, Index rows, Index columns) {
  for (Index i = 0, last = Word::PER_WORD - 1; i < rows; i += Word::PER_WORD)
    for (Index j = 0; j < columns; j += LANES)
      store(to[i / Word::PER_WORD] + j, Word::across(load(from[i] + j), load(from[i + last] + j)));
}

// -> [columns / PER_WORD, rows]: the transpose, as a right factor.
template <class Word>
void pack_transposed(Matrix from, Matrix to, Index rows, Index columns) {
  for (Index i = 0; i < rows; i += LANES)
    for (Index j = 0; j < columns / Word::PER_WORD; j += LANES) {
      Floats square[LANES];
      UNROLLED for (int k = 0; k < LANES; k++)
        square[k] = Word::in_order(from[i + k] + j * Word::PER_WORD);
      transpose(square);
      UNROLLED for (int k = 0; k < LANES; k++) store(to[j + k] + i, square[k]);
    }
}
