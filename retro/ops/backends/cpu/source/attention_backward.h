// Attention's gradients. The weights are computed again from each row's log-sum-exp.
#pragma once

#include "attention.h"

constexpr Index GRADIENT_BLOCK = 64;  // of queries

struct Gradients {
  Heads result, query, key, value;
  Tensor bias;  // which starts as zeros
};

// A block of one head's queries, or of its result's gradient, as both kinds of factor.
template <class Word>
struct Factors {
  Sheet left, right;
  explicit Factors(Index wide) : left(GRADIENT_BLOCK, wide), right(GRADIENT_BLOCK, wide) {}

  void pack(Index tall, Index wide) {
    pack_columns<Word>(left, right, tall, wide);
    pack_rows<Word>(left, left, tall, wide);
  }
};

template <class Word>
void differentiate(const Scene& scene, const Gradients& grads, Index key_head, Tensor totals) {
  constexpr Index per_word = Word::PER_WORD;
  const Index wide = round_up(scene.size(), PACKED), length = round_up(scene.keys, PACKED);
  Sheet keys_across(wide / per_word, length), keys(length / per_word, wide);
  Sheet values_across(wide / per_word, length), key_grad(length, wide), value_grad(length, wide);
  pack_head<Word>(scene.key, key_head, scene.keys, &keys_across, &keys);
  pack_head<Word>(scene.value, key_head, scene.keys, &values_across, nullptr);
  clear(key_grad[0], length * key_grad.down);
  clear(value_grad[0], length * value_grad.down);

  Factors<Word> query(wide), given(wide);
  Sheet weights(GRADIENT_BLOCK, KEY_BLOCK), slopes(GRADIENT_BLOCK, KEY_BLOCK);
  Sheet packed(GRADIENT_BLOCK, KEY_BLOCK), query_grad(GRADIENT_BLOCK, wide);
  Buffer spare(KEY_BLOCK);
  for (Index first = 0; first < scene.queries; first += GRADIENT_BLOCK) {
    const Index count = least(GRADIENT_BLOCK, scene.queries - first);
    const Index tall = round_up(count, TILE_ROWS), start = scene.start_for(first, count);
    const Index end = round_up(scene.end_for(first + count - 1), PACKED);
    for (Index head = key_head * scene.group(); head < (key_head + 1) * scene.group(); head++) {
      float means[GRADIENT_BLOCK], log_sums[GRADIENT_BLOCK];
      scene.query.read_into(query.left, first, count, head, tall, wide);
      grads.result.read_into(given.left, first, count, head, tall, wide);
      scene.result.read_into(query_grad, first, count, head, tall, wide);
      for (Index i = 0; i < count; i++) {
        means[i] = dot(given.left[i], query_grad[i], wide);
        log_sums[i] = *totals.as<float>(totals.at(scene.number, first + i, head));
        if (log_sums[i] == NOTHING) log_sums[i] = 0;
      }
      query.pack(tall, wide);
      given.pack(tall, wide);
      for (Index k = start; k < end; k += KEY_BLOCK) {
        const Index span = least(KEY_BLOCK, end - k);
        multiply<Word>(query.left, keys_across.from(0, k), weights, tall, span, wide, false);
        multiply<Word>(given.left, values_across.from(0, k), slopes, tall, span, wide, false);
        for (Index i = 0; i < count; i++) {
          float *weight = weights[i], *slope = slopes[i], log_sum = log_sums[i], mean = means[i];
          scene.score(weight, first + i, head, k, span, spare);
          for (Index j = 0; j < span; j += LANES) {
            const Floats share = exponential(load(weight + j) - log_sum);
            store(weight + j, share);
            store(slope + j, share * (load(slope + j) - mean));
          }
          if (grads.bias)
            write(grads.bias, grads.bias.at(scene.number, head, first + i, k),
                  least(span, scene.keys - k), slope);
        }
        const Matrix by_key = packed.transposed();
        pack_columns<Word>(weights, packed, tall, span);
        multiply<Word>(by_key, given.right, value_grad.from(k, 0), span, wide, tall, true);
        pack_columns<Word>(slopes, packed, tall, span);
        multiply<Word>(by_key, query.right, key_grad.from(k, 0), span, wide, tall, true);
        pack_rows<Word>(slopes, slopes, tall, span);
        multiply<Word>(slopes, keys.from(k / per_word, 0), query_grad, tall, wide, span, k > start);
      }
      for (Index i = 0; i < count; i++) scale_by(query_grad[i], wide, scene.scale);
      grads.query.write_from(query_grad, first, count, head);
    }
  }
  for (Index k = 0; k < scene.keys; k++) scale_by(key_grad[k], wide, scene.scale);
  grads.key.write_from(key_grad, 0, scene.keys, key_head);
  grads.value.write_from(value_grad, 0, scene.keys, key_head);
}

inline void attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor labels,
                               float scale, Tensor bias, Tensor result, Tensor totals,
                               Tensor query_grad, Tensor key_grad, Tensor value_grad,
                               Tensor bias_grad) {
  const Index heads = key.size[2];
  in_turns(query.size[0] * heads, query.rows() * key.size[1] * key.width(), [&](Index task) {
    const Index b = task / heads;
    auto own = [b](const Tensor& x) { return Heads{x, x.at(b)}; };
    const Scene scene = scene_of(b, query, key, value, labels, scale, bias, result);
    const Gradients grads{own(grad), own(query_grad), own(key_grad), own(value_grad), bias_grad};
    with_words(key.type, [&](auto word) {
      differentiate<decltype(word)>(scene, grads, task % heads, totals);
    });
  });
}
