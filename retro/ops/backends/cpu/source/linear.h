// A linear layer for a few rows, as in decoding. It is bound by memory, so it reads the weights
// once and in order, without packing them.
#pragma once

#include "microkernel.h"

constexpr Index TILE_OUTPUTS = LANES / TILE_ROWS, OUTPUTS_AT_ONCE = 64;

// Returns a tile of dot products: lane i * TILE_OUTPUTS + j is row i of `x` times `weights[j]`.
template <class Layout, class T>
INLINE Floats dot_tile(Matrix x, const T* const* weights, Index width, const char*& ahead,
                               Index prefetch_bytes) {
  Floats sums[LANES] = {};
  for_each_vector<LANES * Layout::K_PACK>(width, [&](Index k, Index count) ALWAYS_INLINE {
    for (Index byte = 0; byte < prefetch_bytes; byte += 64) __builtin_prefetch(ahead + byte);
    ahead += prefetch_bytes;
    Floats right[TILE_OUTPUTS];
    UNROLLED for (int j = 0; j < TILE_OUTPUTS; j++)
      right[j] = in_register(Layout::load_packed(weights[j] + k, count));
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
      const Floats left = in_register(load(x[i] + k / Layout::K_PACK));
      UNROLLED for (int j = 0; j < TILE_OUTPUTS; j++)
        sums[i * TILE_OUTPUTS + j] = Layout::dot_add(sums[i * TILE_OUTPUTS + j], left, right[j]);
    }
  });
  return reduce_add_each(sums);
}

template <class Layout, class T>
void linear_impl(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& result) {
  const Index rows = x.rows(), width = x.width(), outputs = weight.size[0];
  const Index tall = round_up(rows, TILE_ROWS), wide = round_up(width, PACKED);
  // Every tile of rows prefetches its share of the next weights, so that memory is never idle.
  const Index prefetch_bytes = ceil_div(LANES * Layout::K_PACK * sizeof(T) * LANES, tall);
  const Index blocks = ceil_div(outputs, OUTPUTS_AT_ONCE);
  parallel_for(blocks, outputs * width, [&](Index first, Index end, Index) {
    Scratch inputs(tall, wide), sums(tall, OUTPUTS_AT_ONCE);
    for (Index i = 0; i < tall; i++) {
      const Index count = i < rows ? width : 0;
      read(x, x.row(min(i, rows - 1)), count, inputs[i]);
      clear(inputs[i] + count, wide - count);
    }
    pack_rows<Layout>(inputs, inputs, tall, wide);
    for (Index start = first * OUTPUTS_AT_ONCE; first++ < end; start += OUTPUTS_AT_ONCE) {
      const Index count = min(OUTPUTS_AT_ONCE, outputs - start);
      for (Index j = 0; j < count; j += TILE_OUTPUTS) {
        const T* weights[TILE_OUTPUTS];
        for (int k = 0; k < TILE_OUTPUTS; k++)
          weights[k] = weight.as<T>(weight.at(min(start + j + k, outputs - 1)));
        auto ahead = reinterpret_cast<const char*>(weights[0] + TILE_OUTPUTS * width);
        ahead += PAGE_BYTES;
        for (Index i = 0; i < tall; i += TILE_ROWS) {
          float tile[LANES];
          store(tile, dot_tile<Layout>(inputs.from(i, 0), weights, width, ahead, prefetch_bytes));
          UNROLLED for (int k = 0; k < TILE_ROWS; k++)
            std::memcpy(sums[i + k] + j, tile + k * TILE_OUTPUTS, sizeof tile / TILE_ROWS);
        }
      }
      float biases[OUTPUTS_AT_ONCE];
      if (bias) read(bias, bias.at(start), count, biases);
      for (Index i = 0; i < rows; i++) {
        for (Index j = 0; bias && j < count; j += LANES)
          store(sums[i] + j, load(sums[i] + j) + load(biases + j));
        write(result, i * outputs + start, count, sums[i]);
      }
    }
  });
}

inline void linear(Tensor x, Tensor weight, Tensor bias, Tensor result) {
  if (weight.type == FLOAT) return linear_impl<Fp32Layout, float>(x, weight, bias, result);
  if (weight.type == HALF) return linear_impl<Fp32Layout, Half>(x, weight, bias, result);
#ifdef __AVX512BF16__
  linear_impl<Bf16VnniLayout, BFloat>(x, weight, bias, result);
#else
  linear_impl<Fp32Layout, BFloat>(x, weight, bias, result);
#endif
}
