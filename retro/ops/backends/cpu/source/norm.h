// LayerNorm (if `centred`) and RMSNorm.
#pragma once

#include "softmax.h"

// Normalises a row in place, and returns its rstd: the reciprocal of its standard deviation or RMS.
inline float normalize(float* row, Index width, bool centred, float epsilon) {
  if (centred) {
    Floats sum = {};
    for (Index i = 0; i < width; i += LANES) sum += load(row + i);
    const float mean = reduce_add(sum) / width;
    for (Index i = 0; i < width; i += LANES) store(row + i, load(row + i) - mean);
    for (Index i = width; i % LANES; i++) row[i] = 0;
  }
  const float rstd = 1 / std::sqrt(dot(row, row, width) / width + epsilon);
  scale_by(row, width, rstd);
  return rstd;
}

// Normalises each row, and applies the weight and bias. Any `normalized` and `rstds` [rows] are
// filled for the backward pass. A negative `epsilon` means that `x` is already normalised.
inline void norm(Tensor x, Tensor weight, Tensor bias, bool centred, float epsilon, Tensor result,
                 Tensor normalized, Tensor rstds) {
  const Index width = x.width(), rows = x.rows();
  parallel_for(rows, rows * width, [&](Index first, Index end, Index) {
    Buffer row(width), gamma(width), beta(width);
    read(weight, 0, width, gamma);
    bias ? read(bias, 0, width, beta) : clear(beta, round_up(width, LANES));
    for (Index r = first; r < end; r++) {
      read(x, x.row(r), width, row);
      const float rstd = epsilon < 0 ? 1 : normalize(row, width, centred, epsilon);
      if (normalized) write(normalized, r * width, width, row), *rstds.as<float>(r) = rstd;
      for (Index i = 0; i < width; i += LANES)
        store(row + i, fmadd(load(row + i), load(gamma + i), load(beta + i)));
      write(result, r * width, width, row);
    }
  });
}

// Writes the input's gradient to `result`. `sums` [threads, 2, width] receive each thread's partial
// gradients of the weight and the bias.
inline void norm_backward(Tensor grad, Tensor normalized, Tensor rstds, Tensor weight, bool centred,
                          Tensor result, Tensor sums) {
  const Index width = grad.width(), rows = grad.rows(), padded = round_up(width, LANES);
  parallel_for(rows, rows * width, [&](Index first, Index end, Index thread) {
    Buffer row(width), grads(width), gamma(width), gamma_grad(width), beta_grad(width);
    read(weight, 0, width, gamma);
    clear(gamma_grad, padded);
    clear(beta_grad, padded);
    for (Index r = first; r < end; r++) {
      read(normalized, r * width, width, row);
      read(grad, grad.row(r), width, grads);
      const float rstd = *rstds.as<float>(r);
      Floats sum = {}, along = {};
      for (Index i = 0; i < width; i += LANES) {
        const Floats grad_out = load(grads + i), inner = grad_out * load(gamma + i);
        store(gamma_grad + i, fmadd(grad_out, load(row + i), load(gamma_grad + i)));
        store(beta_grad + i, grad_out + load(beta_grad + i));
        store(grads + i, inner);
        sum += inner;
        along = fmadd(inner, load(row + i), along);
      }
      const float mean = centred ? reduce_add(sum) / width : 0, slope = reduce_add(along) / width;
      for (Index i = 0; i < width; i += LANES)
        store(grads + i, (load(grads + i) - mean - load(row + i) * slope) * rstd);
      write(result, r * width, width, grads);
    }
    write(sums, sums.at(thread, 0), width, gamma_grad);
    write(sums, sums.at(thread, 1), width, beta_grad);
  });
}
