// What the attention kernels know about one sequence: where its tokens lie, and its mask.
#pragma once

#include <map>
#include <vector>

#include "microkernel.h"

constexpr int32_t NO_SEGMENT = -1;

// A view of one sequence's queries, keys, values or output, as [tokens, heads, size].
struct Heads {
  Tensor tensor;
  Index start = 0;
  const Index* blocks = nullptr;  // the block table, if the tensor is a paged cache

  Index at(Index token, Index head) const {
    const Index* stride = tensor.stride + tensor.dimensions - 3;  // token, head, channel
    if (!blocks) return start + token * stride[0] + head * stride[1];
    return tensor.at(blocks[token / tensor.size[1]], token % tensor.size[1], head);
  }

  // Reads one head of `count` tokens from `first` as floats, padded with zeros to [tall, wide].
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

// Returns the first key in the sliding window of each of the last `queries` of `keys`, or nothing
// if the window hides no key. Only the keys of a query's own segment count.
inline std::vector<int32_t> window_starts_of(const std::vector<int32_t>& segment_ids, Index queries,
                                             Index keys, Index window) {
  if (!window || window >= keys) return {};
  std::vector<int32_t> starts;
  std::vector<std::vector<int32_t>> members;  // of each segment, so far
  for (Index k = 0; k < keys; k++) {
    Index start = k;
    if (const Index segment = segment_ids[k]; segment != NO_SEGMENT) {
      members.resize(max(members.size(), segment + 1));
      members[segment].push_back(k);
      start = members[segment][max(0, Index(members[segment].size()) - window)];
    }
    if (k >= keys - queries) starts.push_back(start);
  }
  return starts;
}

// A query sees the keys that have its segment id. In causal attention, the queries are the last of
// the keys, and see none after their own position. Otherwise every query is in segment 0.
struct AttentionParams {
  Heads query, key, value, result;
  Index queries, keys;
  bool causal;
  std::vector<int32_t> segment_ids;  // of the keys, padded with NO_SEGMENT to a multiple of PACKED
  float scale;                       // multiplies the dot products of queries and keys
  Index window;                      // how many keys a causal query sees, or 0 for all
  float softcap;                     // the bound of the scaled dot products, or 0 for none
  Tensor bias = {};                  // [b, heads, queries, keys]
  Index batch_index = 0;
  std::vector<int32_t> window_starts =
      window_starts_of(segment_ids, queries, keys, causal ? window : 0);

  Index size() const { return query.tensor.width(); }
  Index heads() const { return query.tensor.size[query.tensor.dimensions - 2]; }
  Index key_heads() const { return key.tensor.size[2]; }
  Index group() const { return heads() / key_heads(); }
  // Returns the position of the first key that query `q` could see.
  Index begin_for(Index q) const { return window_starts.empty() ? 0 : window_starts[q]; }
  // Returns the position after the last key that query `q` could see.
  Index end_for(Index q) const { return causal ? keys - queries + q + 1 : keys; }

  // Returns a query's segment id. Padding gets an id that no key has.
  int32_t segment_of(Index q) const {
    const int32_t segment = causal ? segment_ids[end_for(q) - 1] : 0;
    return segment == NO_SEGMENT ? NO_SEGMENT - 1 : segment;
  }

  // Returns a multiple of PACKED before which none of `count` queries from `first` sees a key.
  Index start_for(Index first, Index count) const {
    Index low = INT32_MAX, high = 0, start = begin_for(first), end = end_for(first + count - 1);
    for (Index q = first; q < first + count; q++) {
      start = min(start, begin_for(q));
      if (segment_of(q) >= 0) low = min(low, segment_of(q)), high = max(high, segment_of(q));
    }
    while (start < end - 1 && (segment_ids[start] < low || segment_ids[start] > high)) start++;
    return start / PACKED * PACKED;
  }

  // Multiplies `count` dot products by `factor` and caps them, in place. Any `slopes` receive the
  // cap's derivatives.
  void cap(float* row, Index count, float factor, float* slopes = nullptr) const {
    const float inward = factor / softcap, outward = softcap;
    for (Index i = 0; i < count; i += LANES) {
      const Floats bounded = fast_tanh(load(row + i) * inward);
      store(row + i, bounded * outward);
      if (slopes) store(slopes + i, 1 - bounded * bounded);
    }
  }

  // Turns one query's dot products with `count` keys from `first` into scores, in place: scales
  // and caps them, adds the bias, and masks them.
  void score(float* row, Index q, Index head, Index first, Index count, float* scratch,
             float* slopes = nullptr) const {
    const int32_t segment = segment_of(q), skipped = begin_for(q) - first;
    const uint32_t reach = end_for(q) - begin_for(q);
    const int32_t* ids = segment_ids.data() + first;
    if (softcap) cap(row, count, scale, slopes);
    const Floats factor = splat(softcap ? 1 : scale);
    const bool is_biased = bool(bias);
    if (is_biased)
      read(bias, bias.at(batch_index, head, q, first), min(count, keys - first), scratch);
    for (int32_t i = 0; i < count; i += LANES) {
      Floats scores = load(row + i) * factor;
      if (is_biased) scores += load(scratch + i);
      scores = load_as<Ints>(ids + i) == segment ? scores : splat(NEG_INF);
      // Unsigned, so that one comparison hides the keys on both sides.
      store(row + i, UInts(iota() + (i - skipped)) < reach ? scores : splat(NEG_INF));
    }
  }
};

// Returns the segment ids for `count` keys from `first` in one row of `ids`, which holds document
// ids in int64, or else a padding mask that is true at the keys to attend to.
inline std::vector<int32_t> segment_ids_of(const Tensor& ids, Index row, Index first, Index count) {
  std::vector<int32_t> segment_ids(round_up(count, PACKED), NO_SEGMENT);
  std::map<Index, int32_t> known = {{NO_SEGMENT, NO_SEGMENT}};  // ids may need all 64 bits
  for (Index i = 0, previous = NO_SEGMENT, segment = NO_SEGMENT; i < count; i++) {
    const Index at = ids.at(row, first + i);
    const Index id = ids.type == BOOL ? *ids.as<bool>(at) - 1 : *ids.as<Index>(at);
    if (id != previous) segment = known.try_emplace(id, known.size() - 1).first->second;
    segment_ids[i] = segment;
    previous = id;
  }
  return segment_ids;
}

// Returns the parameters for sequence `b` of tensors [b, tokens, heads, size].
inline AttentionParams params_for(Index b, const Tensor& query, const Tensor& key,
                                  const Tensor& value, const Tensor& segment_ids, float scale,
                                  Index window, float softcap, const Tensor& bias,
                                  const Tensor& result) {
  auto sequence = [b](const Tensor& x) { return Heads{x, x.at(b)}; };
  return {sequence(query), sequence(key), sequence(value), sequence(result),
          query.size[1], key.size[1], /*causal=*/segment_ids.type == LONG,
          segment_ids_of(segment_ids, b, 0, key.size[1]), scale, window, softcap, bias, b};
}
