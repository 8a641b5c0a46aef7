// LayerNorm, which is `centred`, and RMSNorm.
#pragma once

#include "softmax.h"

// Returns what it has multiplied the row by.
inline float standardise(float* row, Index width, bool centred, float epsilon) {
  if (centred) {
    Floats sum = {};
    for (Index i = 0; i < width; i += LANES) sum += load(row + i);
    const float mean = sum_of(sum) / width;
    for (Index i = 0; i < width; i += LANES) store(row + i, load(row + i) - mean);
    for (Index i = width; i % LANES; i++) row[i] = 0;
  }
  const float factor = 1 / std::sqrt(dot(row, row, width) / width + epsilon);
  scale_by(row, width, factor);
  return factor;
}

// Any `standard` rows and `factors` [rows] are filled for the backward pass. Given a negative
// `epsilon`, the rows are taken to be standard already.
inline void norm(Tensor x, Tensor weight, Tensor bias, bool centred, float epsilon, Tensor result,
                 Tensor standard, Tensor factors) {
  const Index width = x.width(), rows = x.rows();
  in_shares(rows, rows * width, [&](Index first, Index end, Index) {
    Buffer row(width), gains(width), shifts(width);
    read(weight, 0, width, gains);
    bias ? read(bias, 0, width, shifts) : clear(shifts, round_up(width, LANES));
    for (Index r = first; r < end; r++) {
      read(x, x.row(r), width, row);
      const float factor = epsilon < 0 ? 1 : standardise(row, width, centred, epsilon);
      if (standard) write(standard, r * width, width, row), *factors.as<float>(r) = factor;
      for (Index i = 0; i < width; i += LANES)
        store(row + i, multiply_add(load(row + i), load(gains + i), load(shifts + i)));
      write(result, r * width, width, row);
    }
  });
}

// `sums` [threads, 2, width] take each thread's part of the weight's and the bias's gradients.
inline void norm_backward(Tensor grad, Tensor standard, Tensor factors, Tensor weight, bool centred,
                          Tensor result, Tensor sums) {
  const Index width = grad.width(), rows = grad.rows(), padded = round_up(width, LANES);
  in_shares(rows, rows * width, [&](Index first, Index end, Index thread) {
    Buffer row(width), own(width), gains(width), gain_sums(width), shift_sums(width);
    read(weight, 0, width, gains);
    clear(gain_sums, padded);
    clear(shift_sums, padded);
    for (Index r = first; r < end; r++) {
      read(standard, r * width, width, row);
      read(grad, grad.row(r), width, own);
      const float factor = *factors.as<float>(r);
      Floats sum = {}, along = {};
      for (Index i = 0; i < width; i += LANES) {
        const Floats given = load(own + i), inner = given * load(gains + i);
        store(gain_sums + i, multiply_add(given, load(row + i), load(gain_sums + i)));
        store(shift_sums + i, given + load(shift_sums + i));
        store(own + i, inner);
        sum += inner;
        along = multiply_add(inner, load(row + i), along);
      }
      const float mean = centred ? sum_of(sum) / width : 0, slope = sum_of(along) / width;
      for (Index i = 0; i < width; i += LANES)
        store(own + i, (load(own + i) - mean - load(row + i) * slope) * factor);
      write(result, r * width, width, own);
    }
    write(sums, sums.at(thread, 0), width, gain_sums);
    write(sums, sums.at(thread, 1), width, shift_sums);
  });
}
