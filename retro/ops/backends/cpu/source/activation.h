// The feed-forward's activation, times `up` if it is gated. All tensors are contiguous.
#pragma once

#include "runtime.h"

enum Activation : Index { GELU, GELU_TANH, SILU, RELU, SQUARED_RELU };  // as in kernels.py
constexpr Index CHUNK = 1024;

struct ValueAndSlope { Floats value, slope; };

// Returns x * sigmoid(y) and its derivative, where `slope` is dy/dx.
INLINE ValueAndSlope sigmoid_gated(Floats x, Floats y, Floats slope) {
  const Floats sigmoid = 1 / (1 + fast_exp(-y));
  return {x * sigmoid, sigmoid * fmadd(x * slope, 1 - sigmoid, splat(1))};
}

template <Activation kind>
INLINE ValueAndSlope evaluate(Floats x) {
  if constexpr (kind == GELU) {
    // The normal distribution's tail, within 8e-8: Abramowitz and Stegun, 26.2.17.
    const Floats t = 1 / fmadd(maximum(x, -x), splat(0.2316419f), splat(1));
    const Floats density = fast_exp(x * x * -0.5f) * 0.39894228f;
    constexpr float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    Floats series = splat(1.330274429f);
    UNROLLED for (float term : terms) series = fmadd(series, t, splat(term));
    const Floats tail = density * series * t, below = x < 0 ? tail : 1 - tail;
    return {x * below, fmadd(x, density, below)};
  } else if constexpr (kind == GELU_TANH) {
    constexpr float linear = 1.59576912f, cubic = linear * 0.044715f;
    return sigmoid_gated(x, x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
  } else if constexpr (kind == SILU) {
    return sigmoid_gated(x, x, splat(1));
  } else {
    const Floats kept = x < 0 ? Floats{} : x;
    if constexpr (kind == RELU) return {kept, x > 0 ? splat(1) : Floats{}};
    return {kept * kept, 2 * kept};
  }
}

// Calls `use(i, value_and_slope)` for each vector of the row.
template <class Use>
INLINE void for_each_activation(Activation kind, const float* row, Index count, Use use) {
  auto along = [&](auto known) {
    for (Index i = 0; i < count; i += LANES) use(i, evaluate<known.value>(load(row + i)));
  };
  switch (kind) {
    case GELU: return along(std::integral_constant<Activation, GELU>{});
    case GELU_TANH: return along(std::integral_constant<Activation, GELU_TANH>{});
    case SILU: return along(std::integral_constant<Activation, SILU>{});
    case RELU: return along(std::integral_constant<Activation, RELU>{});
    case SQUARED_RELU: return along(std::integral_constant<Activation, SQUARED_RELU>{});
  }
}

// Calls `work(offset, count)` on chunks of the flattened tensor, in parallel.
template <class Work>
void for_each_chunk(const Tensor& x, Work work) {
  const Index numel = x.rows() * x.width();
  parallel_for_dynamic(ceil_div(numel, GRAIN_SIZE), numel, [&](Index item) {
    const Index end = min(numel, (item + 1) * GRAIN_SIZE);
    for (Index at = item * GRAIN_SIZE; at < end; at += CHUNK)
      work(at, min(CHUNK, numel - at));
  });
}

inline void activate(Activation kind, Tensor x, Tensor up, Tensor result) {
  for_each_chunk(x, [&, is_gated = bool(up)](Index at, Index count) {
    alignas(Floats) float row[CHUNK], ups[CHUNK];
    read(x, at, count, row);
    if (is_gated) read(up, at, count, ups);
    for_each_activation(kind, row, count, [&](Index i, ValueAndSlope y) {
      store(row + i, is_gated ? y.value * load(ups + i) : y.value);
    });
    write(result, at, count, row);
  });
}

inline void activate_backward(Activation kind, Tensor grad, Tensor x, Tensor up, Tensor x_grad,
                              Tensor up_grad) {
  for_each_chunk(x, [&, is_gated = bool(up)](Index at, Index count) {
    alignas(Floats) float row[CHUNK], ups[CHUNK], grads[CHUNK];
    read(x, at, count, row);
    read(grad, at, count, grads);
    if (is_gated) read(up, at, count, ups);
    for_each_activation(kind, row, count, [&](Index i, ValueAndSlope y) {
      const Floats grad_out = load(grads + i);
      store(grads + i, is_gated ? grad_out * y.slope * load(ups + i) : grad_out * y.slope);
      store(ups + i, grad_out * y.value);
    });
    write(x_grad, at, count, grads);
    if (is_gated) write(up_grad, at, count, ups);
  });
}
