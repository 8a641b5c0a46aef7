// Softmax and log-sum-exp, a row at a time.
#pragma once

#include <cmath>

#include "call.h"

struct Exponentials {
  float largest, sum;
  float inverse() const { return sum == 0 ? 0 : 1 / sum; }
  float log_sum() const { return largest + std::log(sum); }
};

// Turns `count` scores into e^(score - largest), followed by zeros up to a whole vector. That takes
// long enough to fetch as many `coming` floats meanwhile.
inline Exponentials exponentiate(float* row, Index count, const char* coming = nullptr) {
  for (Index i = count; i % LANES; i++) row[i] = NOTHING;
  Floats peak = all(NOTHING), sum = {};
  for (Index i = 0; i < count; i += 2 * LANES)
    peak = larger(peak, larger(load(row + i), load(row + (i + LANES < count ? i + LANES : i))));
  float largest = largest_of(peak);
  if (largest == NOTHING) largest = 0;
  for (Index i = 0; i < count; i += LANES) {
    if (coming) __builtin_prefetch(coming + i * sizeof(float), 0, 2);
    Floats weights = exponential(load(row + i) - largest);
    store(row + i, weights);
    sum += weights;
  }
  return {largest, sum_of(sum)};
}

inline void scale_by(float* row, Index count, float factor) {
  for (Index i = 0; i < count; i += LANES) store(row + i, load(row + i) * factor);
}

inline float dot(const float* a, const float* b, Index count) {
  Floats sums[4] = {};  // as one would wait for its own last addition
  Index i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES)
    UNROLLED for (int k = 0; k < 4; k++)
      sums[k] = multiply_add(load(a + i + k * LANES), load(b + i + k * LANES), sums[k]);
  for (; i < count; i += LANES) sums[0] = multiply_add(load(a + i), load(b + i), sums[0]);
  return sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
}

inline void softmax(Tensor scores, float scale, Tensor mask, bool causal, Tensor weights) {
  const Index queries = scores.size[2], keys = scores.size[3], rows = scores.rows();
  in_shares(rows, rows * keys, [&](Index first, Index end, Index) {
    Buffer row(keys), visible(keys);
    for (Index r = first; r < end; r++) {
      const Index seen = causal ? most(0, r % queries + 1 + keys - queries) : keys;
      read(scores, scores.row(r), seen, row);
      if (mask) {
        read(mask, mask.row(r), seen, visible);
        for (Index i = 0; i < seen; i += LANES)
          store(row + i, load(visible + i) != 0 ? load(row + i) * scale : all(NOTHING));
      } else {
        scale_by(row, seen, scale);
      }
      const char* coming = scores.data + scores.row(r + 2) * scores.bytes();
      scale_by(row, seen, exponentiate(row, seen, coming).inverse());
      clear(row + seen, keys - seen);
      stream(weights, r * keys, keys, row);
    }
    finish_streaming();
  });
}

inline void softmax_backward(Tensor grad, Tensor weights, float scale, Tensor result) {
  const Index keys = grad.width(), rows = grad.rows();
  in_shares(rows, rows * keys, [&](Index first, Index end, Index) {
    Buffer row(keys), own(keys);
    for (Index r = first; r < end; r++) {
      read(grad, grad.row(r), keys, row);
      read(weights, weights.row(r), keys, own);
      const float mean = dot(row, own, keys);
      for (Index i = 0; i < keys; i += LANES)
        store(row + i, (load(row + i) - mean) * load(own + i) * scale);
      stream(result, r * keys, keys, row);
    }
    finish_streaming();
  });
}

inline void log_sum_exp(Tensor logits, Tensor totals) {
  const Index width = logits.width(), rows = logits.rows();
  in_shares(rows, rows * width, [&](Index first, Index end, Index) {
    Buffer row(width);
    for (Index r = first; r < end; r++) {
      read(logits, logits.row(r), width, row);
      *totals.as<float>(r) = exponentiate(row, width).log_sum();
    }
  });
}

inline void log_sum_exp_backward(Tensor logits, Tensor totals, Tensor grad, Tensor result) {
  const Index width = logits.width(), rows = logits.rows();
  in_shares(rows, rows * width, [&](Index first, Index end, Index) {
    Buffer row(width);
    for (Index r = first; r < end; r++) {
      const float total = *totals.as<float>(totals.at(r)), factor = *grad.as<float>(grad.at(r));
      read(logits, logits.row(r), width, row);
      for (Index i = 0; i < width; i += LANES)
        store(row + i, exponential(load(row + i) - total) * factor);
      write(result, r * width, width, row);
    }
  });
}
