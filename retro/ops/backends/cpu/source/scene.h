// One sequence's attention: where its tokens lie, and which of them see each other.
#pragma once

#include <map>
#include <vector>

#include "words.h"

constexpr int32_t NO_LABEL = -1;

// Heads of `size` values, for each of a sequence's tokens.
struct Heads {
  Tensor tensor;
  Index start = 0;
  const Index* blocks = nullptr;  // of a paged cache, whose tokens are not in one run

  Index at(Index token, Index head) const {
    const Index* stride = tensor.stride + tensor.dimensions - 3;  // token, head, channel
    if (!blocks) return start + token * stride[0] + head * stride[1];
    return tensor.at(blocks[token / tensor.size[1]], token % tensor.size[1], head);
  }

  // As floats [tall, wide], with zeros around the `count` tokens from `first`.
  void read_into(Matrix to, Index first, Index count, Index head, Index tall, Index wide) const {
    const Index eight_tokens = 8 * tensor.stride[tensor.dimensions - 3] * tensor.bytes();
    for (Index i = 0; i < tall; i++) {
      const Index size = i < count ? tensor.width() : 0;
      if (size) read(tensor, at(first + i, head), size, to[i], eight_tokens);
      if (size < wide) clear(to[i] + size, wide - size);
    }
  }

  void write_from(Matrix from, Index first, Index count, Index head) const {
    for (Index i = 0; i < count; i++) write(tensor, at(first + i, head), tensor.width(), from[i]);
  }
};

// A query sees the keys that have its label: all of them or, if causal, those up to its own place.
// The queries are then the last of the keys. Otherwise they have the label 0.
struct Scene {
  Heads query, key, value, result;
  Index queries, keys;
  bool causal;
  std::vector<int32_t> labels;  // of the keys, then NO_LABEL up to a multiple of PACKED
  float scale;                  // of the products of queries and keys
  Tensor bias = {};             // [b, heads, queries, keys]
  Index number = 0;             // in the batch

  Index size() const { return query.tensor.width(); }
  Index heads() const { return query.tensor.size[query.tensor.dimensions - 2]; }
  Index key_heads() const { return key.tensor.size[2]; }
  Index group() const { return heads() / key_heads(); }
  Index end_for(Index q) const { return causal ? keys - queries + q + 1 : keys; }

  // Padding gets one that no key has.
  int32_t label_of(Index q) const {
    const int32_t label = causal ? labels[end_for(q) - 1] : 0;
    return label == NO_LABEL ? NO_LABEL - 1 : label;
  }

  // A multiple of PACKED, before which none of these queries sees a key.
  Index start_for(Index first, Index count) const {
    Index low = INT32_MAX, high = 0, start = 0, end = end_for(first + count - 1);
    for (Index q = first; q < first + count; q++)
      if (label_of(q) >= 0) low = least(low, label_of(q)), high = most(high, label_of(q));
    while (start < end - 1 && (labels[start] < low || labels[start] > high)) start++;
    return start / PACKED * PACKED;
  }

  // Turns one query's products with `count` keys from `first` into scores.
  void score(float* row, Index q, Index head, Index first, Index count, float* spare) const {
    const int32_t label = label_of(q), end = end_for(q) - first, *own = labels.data() + first;
    const Floats factor = all(scale);
    const bool is_biased = bool(bias);
    if (is_biased) read(bias, bias.at(number, head, q, first), least(count, keys - first), spare);
    for (int32_t i = 0; i < count; i += LANES) {
      Floats scores = load(row + i) * factor;
      if (is_biased) scores += load(spare + i);
      scores = bits_at<Ints>(own + i) == label ? scores : all(NOTHING);
      store(row + i, lane_numbers() < end - i ? scores : all(NOTHING));
    }
  }
};

// From documents' numbers, or from flags that are true at real keys.
inline std::vector<int32_t> labels_of(const Tensor& source, Index row, Index count) {
  std::vector<int32_t> labels(round_up(count, PACKED), NO_LABEL);
  std::map<Index, int32_t> known = {{NO_LABEL, NO_LABEL}};  // numbers may need all 64 bits
  for (Index i = 0, previous = NO_LABEL, label = NO_LABEL; i < count; i++) {
    const Index at = source.at(row, i);
    const Index id = source.type == BOOL ? *source.as<bool>(at) - 1 : *source.as<Index>(at);
    if (id != previous) label = known.try_emplace(id, known.size() - 1).first->second;
    labels[i] = label;
    previous = id;
  }
  return labels;
}

// Sequence `b` of tensors [b, tokens, heads, size].
inline Scene scene_of(Index b, const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& labels, float scale, const Tensor& bias, const Tensor& result) {
  auto own = [b](const Tensor& x) { return Heads{x, x.at(b)}; };
  return {own(query),  own(key),            own(value),
          own(result), query.size[1],       key.size[1],
          labels.type == LONG, labels_of(labels, b, key.size[1]), scale, bias, b};
}
