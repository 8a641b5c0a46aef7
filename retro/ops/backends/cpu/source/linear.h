// The product of a few rows with a weight matrix, which is read once, in order, where it lies.
#pragma once

#include "words.h"

constexpr Index TILE_OUTPUTS = LANES / TILE_ROWS, OUTPUTS_AT_ONCE = 64;

// Lane i * TILE_OUTPUTS + j is the product of row i of `x` with `weights[j]`.
template <class Word, class T>
INLINE Floats tile_of_products(Matrix x, const T* const* weights, Index width, const char*& ahead,
                               Index advance) {
  Floats sums[LANES] = {};
  over_vectors<LANES * Word::PER_WORD>(width, [&](Index k, Index count) ALWAYS_INLINE {
    for (Index byte = 0; byte < advance; byte += 64) __builtin_prefetch(ahead + byte);
    ahead += advance;
    Floats right[TILE_OUTPUTS];
    UNROLLED for (int j = 0; j < TILE_OUTPUTS; j++)
      right[j] = in_register(Word::words(weights[j] + k, count));
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
      const Floats left = in_register(load(x[i] + k / Word::PER_WORD));
      UNROLLED for (int j = 0; j < TILE_OUTPUTS; j++)
        sums[i * TILE_OUTPUTS + j] = Word::add_product(sums[i * TILE_OUTPUTS + j], left, right[j]);
    }
  });
  return sum_of_each(sums);
}

template <class Word, class T>
void linear_of(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& result) {
  const Index rows = x.rows(), width = x.width(), outputs = weight.size[0];
  const Index tall = round_up(rows, TILE_ROWS), wide = round_up(width, PACKED);
  // Every tile of rows fetches its share of the coming weights, so that memory is never idle.
  const Index advance = count_of(LANES * Word::PER_WORD * sizeof(T) * LANES, tall);
  const Index blocks = count_of(outputs, OUTPUTS_AT_ONCE);
  in_shares(blocks, outputs * width, [&](Index first, Index end, Index) {
    Sheet inputs(tall, wide), sums(tall, OUTPUTS_AT_ONCE);
    for (Index i = 0; i < tall; i++) {
      const Index count = i < rows ? width : 0;
      read(x, x.row(least(i, rows - 1)), count, inputs[i]);
      clear(inputs[i] + count, wide - count);
    }
    pack_rows<Word>(inputs, inputs, tall, wide);
    for (Index start = first * OUTPUTS_AT_ONCE; first++ < end; start += OUTPUTS_AT_ONCE) {
      const Index count = least(OUTPUTS_AT_ONCE, outputs - start);
      for (Index j = 0; j < count; j += TILE_OUTPUTS) {
        const T* weights[TILE_OUTPUTS];
        for (int k = 0; k < TILE_OUTPUTS; k++)
          weights[k] = weight.as<T>(weight.at(least(start + j + k, outputs - 1)));
        auto ahead = reinterpret_cast<const char*>(weights[0] + TILE_OUTPUTS * width);
        ahead += PAGE_BYTES;
        for (Index i = 0; i < tall; i += TILE_ROWS) {
          float tile[LANES];
          store(tile, tile_of_products<Word>(inputs.from(i, 0), weights, width, ahead, advance));
          UNROLLED for (int k = 0; k < TILE_ROWS; k++)
            std::memcpy(sums[i + k] + j, tile + k * TILE_OUTPUTS, sizeof tile / TILE_ROWS);
        }
      }
      float shifts[OUTPUTS_AT_ONCE];
      if (bias) read(bias, bias.at(start), count, shifts);
      for (Index i = 0; i < rows; i++) {
        for (Index j = 0; bias && j < count; j += LANES)
          store(sums[i] + j, load(sums[i] + j) + load(shifts + j));
        write(result, i * outputs + start, count, sums[i]);
      }
    }
  });
}

inline void linear(Tensor x, Tensor weight, Tensor bias, Tensor result) {
  if (weight.type == FLOAT) return linear_of<Singles, float>(x, weight, bias, result);
  if (weight.type == HALF) return linear_of<Singles, Half>(x, weight, bias, result);
#ifdef __AVX512BF16__
  linear_of<Pairs, BFloat>(x, weight, bias, result);
#else
  linear_of<Singles, BFloat>(x, weight, bias, result);
#endif
}
