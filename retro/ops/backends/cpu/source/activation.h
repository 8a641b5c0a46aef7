// The feed-forward's activation, times `up` if it is gated. All tensors are contiguous.
#pragma once

#include "call.h"

enum Activation : Index { GELU, GELU_TANH, SILU, RELU, SQUARED_RELU };  // as in kernels.py
constexpr Index ACTIVATED_AT_ONCE = 1024;

struct Curve { Floats value, slope; };

// x sigmoid(y), where y has the given slope.
INLINE Curve sigmoid_gated(Floats x, Floats y, Floats slope) {
  const Floats share = 1 / (1 + exponential(-y));
  return {x * share, share * multiply_add(x * slope, 1 - share, all(1))};
}

template <Activation kind>
INLINE Curve curve(Floats x) {
  if constexpr (kind == GELU) {
    // The normal distribution's tail, within 8e-8: Abramowitz and Stegun, 26.2.17.
    const Floats t = 1 / multiply_add(larger(x, -x), all(0.2316419f), all(1));
    const Floats density = exponential(x * x * -0.5f) * 0.39894228f;
    constexpr float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    Floats series = all(1.330274429f);
    UNROLLED for (float term : terms) series = multiply_add(series, t, all(term));
    const Floats tail = density * series * t, below = x < 0 ? tail : 1 - tail;
    return {x * below, multiply_add(x, density, below)};
  } else if constexpr (kind == GELU_TANH) {
    constexpr float linear = 1.59576912f, cubic = linear * 0.044715f;
    return sigmoid_gated(x, x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
  } else if constexpr (kind == SILU) {
    return sigmoid_gated(x, x, all(1));
  } else {
    const Floats kept = x < 0 ? Floats{} : x;
    return kind == RELU ? Curve{kept, x > 0 ? all(1) : Floats{}} : Curve{kept * kept, 2 * kept};
  }
}

// Calls `use(i, curve)` for each vector of the row.
template <class Use>
INLINE void along_curve(Activation kind, const float* row, Index count, Use use) {
  auto along = [&](auto known) {
    for (Index i = 0; i < count; i += LANES) use(i, curve<known.value>(load(row + i)));
  };
  switch (kind) {
    case GELU: return along(std::integral_constant<Activation, GELU>{});
    case GELU_TANH: return along(std::integral_constant<Activation, GELU_TANH>{});
    case SILU: return along(std::integral_constant<Activation, SILU>{});
    case RELU: return along(std::integral_constant<Activation, RELU>{});
    case SQUARED_RELU: return along(std::integral_constant<Activation, SQUARED_RELU>{});
  }
}

// Calls `work(offset, count)` on runs of the tensor's values.
template <class Work>
void in_runs(const Tensor& x, Work work) {
  const Index total = x.rows() * x.width();
  in_turns(count_of(total, WORTH_THREADS), total, [&](Index item) {
    const Index end = least(total, (item + 1) * WORTH_THREADS);
    for (Index at = item * WORTH_THREADS; at < end; at += ACTIVATED_AT_ONCE)
      work(at, least(ACTIVATED_AT_ONCE, total - at));
  });
}

inline void activate(Activation kind, Tensor x, Tensor up, Tensor result) {
  in_runs(x, [&, is_gated = bool(up)](Index at, Index count) {
    alignas(Floats) float row[ACTIVATED_AT_ONCE], ups[ACTIVATED_AT_ONCE];
    read(x, at, count, row);
    if (is_gated) read(up, at, count, ups);
    along_curve(kind, row, count, [&](Index i, Curve y) {
      store(row + i, is_gated ? y.value * load(ups + i) : y.value);
    });
    write(result, at, count, row);
  });
}

inline void activate_backward(Activation kind, Tensor grad, Tensor x, Tensor up, Tensor x_grad,
                              Tensor up_grad) {
  in_runs(x, [&, is_gated = bool(up)](Index at, Index count) {
    alignas(Floats) float row[ACTIVATED_AT_ONCE], ups[ACTIVATED_AT_ONCE], own[ACTIVATED_AT_ONCE];
    read(x, at, count, row);
    read(grad, at, count, own);
    if (is_gated) read(up, at, count, ups);
    along_curve(kind, row, count, [&](Index i, Curve y) {
      const Floats given = load(own + i);
      store(own + i, is_gated ? given * y.slope * load(ups + i) : given * y.slope);
      store(ups + i, given * y.value);
    });
    write(x_grad, at, count, own);
    if (is_gated) write(up_grad, at, count, ups);
  });
}
