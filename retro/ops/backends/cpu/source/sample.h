// Drawing a token from each row of logits, as ops/sampling.py describes. Nothing is sorted.
#pragma once

#include <cfloat>

#include "softmax.h"

INLINE UInts mix(UInts x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Returns the k-th largest of `count` logits, by bisection between values that occur.
inline float kth_largest(const float* logits, Index count, float k, float largest) {
  float low = -FLT_MAX, high = largest;
  while (low < high) {
    float middle = low / 2 + high / 2;
    if (middle <= low) middle = high;
    Floats reached = {}, least_above = splat(largest), most_below = splat(NEG_INF);
    for (Index i = 0; i < count; i += LANES) {
      const Floats x = load(logits + i);
      reached += x >= middle ? splat(1) : Floats{};
      least_above = (x >= middle) & (x < least_above) ? x : least_above;
      most_below = (x < middle) & (x > most_below) ? x : most_below;
    }
    if (reduce_add(reached) >= k) low = -reduce_max(-least_above);
    else high = reduce_max(most_below);
  }
  return low;
}

// Returns the sum of the weights of the logits above `bound`.
inline float mass_above(const float* logits, const float* weights, Index count, float bound) {
  Floats mass = {};
  for (Index i = 0; i < count; i += LANES)
    mass += load(logits + i) > bound ? load(weights + i) : Floats{};
  return reduce_add(mass);
}

// Returns the token that wins the race among those whose logits are above `bound`.
inline Index race(const float* logits, const float* weights, Index count, float bound, Index key) {
  Index winner = 0;
  float best = 0;
  for (Index i = 0; i < count; i += LANES) {
    const UInts bits = mix(mix(UInts(iota() + int32_t(i)) ^ uint32_t(key)) ^ uint32_t(key >> 32));
    // A time is at least its uniform variable, which rules out most tokens without a logarithm.
    const Floats least_time = __builtin_convertvector(Ints(bits >> 8), Floats) * 0x1p-24f;
    const Floats weight = load(logits + i) > bound ? load(weights + i) : Floats{};
    if (reduce_max(weight - best * least_time) <= 0) continue;
    for (int lane = 0; lane < LANES; lane++) {
      const float uniform = std::fmin((float(bits[lane]) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
      const float speed = weight[lane] / -std::log1p(-uniform);
      if (speed > best) best = speed, winner = i + lane;
    }
  }
  return winner;
}

// `logits` is padded with -inf to a whole vector, and `weights` is room for as many floats.
inline Index draw(const float* logits, float* weights, Index count, const float* options,
                  Index key) {
  const float temperature = options[0], top_k = options[1], top_p = options[2];
  Floats maxima = splat(NEG_INF), nans = {};
  Ints places = {};
  for (Index i = 0; i < count; i += LANES) {
    const Floats x = load(logits + i);
    nans = x == x ? nans : splat(1);
    places = x > maxima ? iota() + int32_t(i) : places;
    maxima = maximum(x, maxima);
  }
  const float largest = reduce_max(maxima);
  if (reduce_max(nans) || !std::isfinite(largest)) return -1;
  if (temperature == 0) {
    Index first = count;
    for (int lane = 0; lane < LANES; lane++)
      if (maxima[lane] == largest) first = min(first, places[lane]);
    return first;
  }

  const float least = top_k ? kth_largest(logits, count, top_k, largest) : NEG_INF;
  Floats total = {};
  for (Index i = 0; i < count; i += LANES) {
    const Floats x = load(logits + i);
    const Floats weight = x >= least ? fast_exp((x - largest) / temperature) : Floats{};
    store(weights + i, weight);
    total += weight;
  }
  // A winner outside top_p rules out all that are no likelier. The others run the same race again.
  for (float bound = NEG_INF;;) {
    const Index winner = race(logits, weights, count, bound, key);
    bound = logits[winner];
    if (top_p == 1 || bound == largest) return winner;
    if (mass_above(logits, weights, count, bound) < top_p * reduce_add(total)) return winner;
  }
}

inline void sample(Tensor logits, Tensor options, Tensor keys, Tensor tokens) {
  const Index width = logits.width(), rows = logits.rows();
  parallel_for(rows, rows * width, [&](Index first, Index end, Index) {
    Buffer row(width), weights(width);
    for (Index r = first; r < end; r++) {
      read(logits, logits.row(r), width, row);
      for (Index i = width; i % LANES; i++) row[i] = NEG_INF;
      const float* own = options.as<float>(options.at(r));
      *tokens.as<Index>(r) = draw(row, weights, width, own, *keys.as<Index>(keys.at(r)));
    }
  });
}
