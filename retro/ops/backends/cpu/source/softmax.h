// Softmax and log-sum-exp, a row at a time.
#pragma once

#include <cmath>

#include "runtime.h"

// A row's maximum, and its sum of e^(score - maximum).
struct SoftmaxStats {
  float row_max, sum;
  float inverse() const { return sum == 0 ? 0 : 1 / sum; }
  float lse() const { return row_max + std::log(sum); }
};

// Turns `count` scores into e^(score - maximum) in place, padded with zeros to a whole vector. That
// is slow enough to prefetch as many floats from `prefetch` meanwhile.
inline SoftmaxStats exponentiate(float* row, Index count, const char* prefetch = nullptr) {
  for (Index i = count; i % LANES; i++) row[i] = NEG_INF;
  Floats maxima = splat(NEG_INF), sum = {};
  for (Index i = 0; i < count; i += 2 * LANES)
    maxima = maximum(maxima,
                     maximum(load(row + i), load(row + (i + LANES < count ? i + LANES : i))));
  float row_max = reduce_max(maxima);
  if (row_max == NEG_INF) row_max = 0;
  for (Index i = 0; i < count; i += LANES) {
    if (prefetch) __builtin_prefetch(prefetch + i * sizeof(float), 0, 2);
    Floats weights = fast_exp(load(row + i) - row_max);
    store(row + i, weights);
    sum += weights;
  }
  return {row_max, reduce_add(sum)};
}

inline void scale_by(float* row, Index count, float factor) {
  for (Index i = 0; i < count; i += LANES) store(row + i, load(row + i) * factor);
}

inline float dot(const float* a, const float* b, Index count) {
  Floats sums[4] = {};  // several accumulators hide the latency of an addition
  Index i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES)
    UNROLLED for (int k = 0; k < 4; k++)
      sums[k] = fmadd(load(a + i + k * LANES), load(b + i + k * LANES), sums[k]);
  for (; i < count; i += LANES) sums[0] = fmadd(load(a + i), load(b + i), sums[0]);
  return reduce_add(sums[0] + sums[1] + (sums[2] + sums[3]));
}

inline void softmax(Tensor scores, float scale, Tensor mask, bool causal, Tensor weights) {
  const Index queries = scores.size[2], keys = scores.size[3], rows = scores.rows();
  parallel_for(rows, rows * keys, [&](Index first, Index end, Index) {
    Buffer row(keys), visible(keys);
    for (Index r = first; r < end; r++) {
      const Index limit = causal ? max(0, r % queries + 1 + keys - queries) : keys;
      read(scores, scores.row(r), limit, row);
      if (mask) {
        read(mask, mask.row(r), limit, visible);
        for (Index i = 0; i < limit; i += LANES)
          store(row + i, load(visible + i) != 0 ? load(row + i) * scale : splat(NEG_INF));
      } else {
        scale_by(row, limit, scale);
      }
      const char* prefetch = scores.data + scores.row(r + 2) * scores.bytes();
      scale_by(row, limit, exponentiate(row, limit, prefetch).inverse());
      clear(row + limit, keys - limit);
      stream(weights, r * keys, keys, row);
    }
    finish_streaming();
  });
}

inline void softmax_backward(Tensor grad, Tensor weights, float scale, Tensor result) {
  const Index keys = grad.width(), rows = grad.rows();
  parallel_for(rows, rows * keys, [&](Index first, Index end, Index) {
    Buffer row(keys), probs(keys);
    for (Index r = first; r < end; r++) {
      read(grad, grad.row(r), keys, row);
      read(weights, weights.row(r), keys, probs);
      const float mean = dot(row, probs, keys);
      for (Index i = 0; i < keys; i += LANES)
        store(row + i, (load(row + i) - mean) * load(probs + i) * scale);
      stream(result, r * keys, keys, row);
    }
    finish_streaming();
  });
}

inline void logsumexp(Tensor logits, Tensor lse) {
  const Index width = logits.width(), rows = logits.rows();
  parallel_for(rows, rows * width, [&](Index first, Index end, Index) {
    Buffer row(width);
    for (Index r = first; r < end; r++) {
      read(logits, logits.row(r), width, row);
      *lse.as<float>(r) = exponentiate(row, width).lse();
    }
  });
}

inline void logsumexp_backward(Tensor logits, Tensor lse, Tensor grad, Tensor result) {
  const Index width = logits.width(), rows = logits.rows();
  parallel_for(rows, rows * width, [&](Index first, Index end, Index) {
    Buffer row(width);
    for (Index r = first; r < end; r++) {
      const float row_lse = *lse.as<float>(lse.at(r)), factor = *grad.as<float>(grad.at(r));
      read(logits, logits.row(r), width, row);
      for (Index i = 0; i < width; i += LANES)
        store(row + i, fast_exp(load(row + i) - row_lse) * factor);
      write(result, r * width, width, row);
    }
  });
}
