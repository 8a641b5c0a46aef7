// The backward pass of attention. As in FlashAttention, the weights are recomputed from each
// query's log-sum-exp, and `delta` is the dot product of its output with the output's gradient.
#pragma once

#include "attention.h"

constexpr Index GRADIENT_BLOCK = 64;  // of queries

struct Gradients {
  Heads result, query, key, value;
  Tensor bias;  // zeroed by the caller, as masked blocks are skipped
};

// A block of one head's queries, or of its output's gradient, packed as a left and a right operand.
template <class Layout>
struct PackedOperand {
  Scratch left, right;
  explicit PackedOperand(Index wide) : left(GRADIENT_BLOCK, wide), right(GRADIENT_BLOCK, wide) {}

  void pack(Index tall, Index wide) {
    pack_columns<Layout>(left, right, tall, wide);
    pack_rows<Layout>(left, left, tall, wide);
  }
};

// Computes dK and dV for one KV head of one sequence, and dQ for the query heads that share it.
template <class Layout>
void attend_backward(const AttentionParams& params, const Gradients& grads,
                     Index key_head, Tensor lse) {
  constexpr Index k_pack = Layout::K_PACK;
  const Index wide = round_up(params.size(), PACKED), length = round_up(params.keys, PACKED);
  Scratch keys_t(wide / k_pack, length), keys(length / k_pack, wide);
  Scratch values_t(wide / k_pack, length), key_grad(length, wide), value_grad(length, wide);
  pack_head<Layout>(params.key, key_head, params.keys, &keys_t, &keys);
  pack_head<Layout>(params.value, key_head, params.keys, &values_t, nullptr);
  clear(key_grad[0], length * key_grad.row_stride);
  clear(value_grad[0], length * value_grad.row_stride);

  PackedOperand<Layout> query(wide), grad_out(wide);
  Scratch weights(GRADIENT_BLOCK, KEY_BLOCK), score_grads(GRADIENT_BLOCK, KEY_BLOCK);
  Scratch packed(GRADIENT_BLOCK, KEY_BLOCK), query_grad(GRADIENT_BLOCK, wide);
  Buffer scratch(KEY_BLOCK), slopes(KEY_BLOCK);
  for (Index first = 0; first < params.queries; first += GRADIENT_BLOCK) {
    const Index count = min(GRADIENT_BLOCK, params.queries - first);
    const Index tall = round_up(count, TILE_ROWS), start = params.start_for(first, count);
    const Index end = round_up(params.end_for(first + count - 1), PACKED);
    for (Index head = key_head * params.group(); head < (key_head + 1) * params.group(); head++) {
      float deltas[GRADIENT_BLOCK], block_lse[GRADIENT_BLOCK];
      params.query.read_into(query.left, first, count, head, tall, wide);
      grads.result.read_into(grad_out.left, first, count, head, tall, wide);
      params.result.read_into(query_grad, first, count, head, tall, wide);
      for (Index i = 0; i < count; i++) {
        deltas[i] = dot(grad_out.left[i], query_grad[i], wide);
        block_lse[i] = *lse.as<float>(lse.at(params.batch_index, first + i, head));
        if (block_lse[i] == NEG_INF) block_lse[i] = 0;
      }
      query.pack(tall, wide);
      grad_out.pack(tall, wide);
      for (Index k = start; k < end; k += KEY_BLOCK) {
        const Index span = min(KEY_BLOCK, end - k);
        gemm<Layout>(query.left, keys_t.from(0, k), weights, tall, span, wide, false);
        gemm<Layout>(grad_out.left, values_t.from(0, k), score_grads, tall, span, wide, false);
        for (Index i = 0; i < count; i++) {
          float *weight = weights[i], *score_grad = score_grads[i];
          const float row_lse = block_lse[i], delta = deltas[i];
          params.score(weight, first + i, head, k, span, scratch, slopes);
          for (Index j = 0; j < span; j += LANES) {
            const Floats probs = fast_exp(load(weight + j) - row_lse);
            store(weight + j, probs);
            store(score_grad + j, probs * (load(score_grad + j) - delta));
          }
          if (grads.bias)
            write(grads.bias, grads.bias.at(params.batch_index, head, first + i, k),
                  min(span, params.keys - k), score_grad);
          if (params.softcap)  // only now, as the bias is added after the cap
            for (Index j = 0; j < span; j += LANES)
              store(score_grad + j, load(score_grad + j) * load(slopes + j));
        }
        const Matrix by_key = packed.transposed();
        pack_columns<Layout>(weights, packed, tall, span);
        gemm<Layout>(by_key, grad_out.right, value_grad.from(k, 0), span, wide, tall, true);
        pack_columns<Layout>(score_grads, packed, tall, span);
        gemm<Layout>(by_key, query.right, key_grad.from(k, 0), span, wide, tall, true);
        pack_rows<Layout>(score_grads, score_grads, tall, span);
        gemm<Layout>(score_grads, keys.from(k / k_pack, 0), query_grad, tall, wide,
                     span, k > start);
      }
      for (Index i = 0; i < count; i++) scale_by(query_grad[i], wide, params.scale);
      grads.query.write_from(query_grad, first, count, head);
    }
  }
  for (Index k = 0; k < params.keys; k++) scale_by(key_grad[k], wide, params.scale);
  grads.key.write_from(key_grad, 0, params.keys, key_head);
  grads.value.write_from(value_grad, 0, params.keys, key_head);
}

inline void attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value,
                               Tensor segment_ids, float scale, Index window, float softcap,
                               Tensor bias, Tensor result, Tensor lse, Tensor query_grad,
                               Tensor key_grad, Tensor value_grad, Tensor bias_grad) {
  const Index heads = key.size[2], values = query.rows() * key.size[1] * key.width();
  parallel_for_dynamic(query.size[0] * heads, values, [&](Index task) {
    const Index b = task / heads;
    auto sequence = [b](const Tensor& x) { return Heads{x, x.at(b)}; };
    const auto params =
        params_for(b, query, key, value, segment_ids, scale, window, softcap, bias, result);
    const Gradients grads{sequence(grad), sequence(query_grad), sequence(key_grad),
                          sequence(value_grad), bias_grad};
    dispatch_layout(key.type, [&](auto layout) {
      attend_backward<decltype(layout)>(params, grads, task % heads, lse);
    });
  });
}
