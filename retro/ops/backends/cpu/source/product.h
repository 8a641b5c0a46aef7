// The product of two large matrices. It casts and transposes them, adds the bias and sums the
// bias's gradient on the way, each of which would otherwise be a pass through memory.
#pragma once

#include "words.h"

// A tile of sums, which takes three quarters of the registers.
constexpr int SUM_ROWS = 6, SUM_VECTORS = VECTOR_BITS == 512 ? 4 : 2;
constexpr Index STRIP = SUM_VECTORS * LANES;  // of columns, and a multiple of PACKED
constexpr Index BLOCK_ROWS = 576, BLOCK_COLUMNS = 256, BLOCK_WORDS = 128, ROWS_PER_PASS = 96;

// A part of a factor: `count` rows of the left one or columns of the right one, by `depth`.
struct Part {
  Tensor tensor;  // whose last dimension is contiguous
  bool is_depth_last;
  Index first, count, start, depth;

  Index lines() const { return is_depth_last ? count : depth; }
  Index length() const { return is_depth_last ? depth : count; }
  Index at(Index line) const {
    return is_depth_last ? tensor.at(first + line, start) : tensor.at(start + line, first);
  }

  // PACKED of its lines as floats, with zeros around them up to `wide`.
  void read_into(Matrix to, Index from, Index wide) const {
    for (Index i = 0; i < PACKED; i++) {
      const Index size = from + i < lines() ? length() : 0;
      if (size) read(tensor, at(from + i), size, to[i]);
      if (size < wide) clear(to[i] + size, wide - size);
    }
  }

  // With the depth first, calls `put(word, column, vector)` for `deep` lines of `wide` values.
  template <class Word, class Put>
  INLINE void in_words(Index deep, Index wide, Put put) const {
    typed(tensor, at(0), [=, pitch = tensor.stride[0], depth = depth, count = count](auto* from) {
      for (Index line = 0; line < deep; line += Word::PER_WORD) {
        const auto *first = from + line * pitch, *second = first + pitch;
        Index j = 0;
        for (; line + 1 < depth && j + LANES <= count; j += LANES)
          put(line / Word::PER_WORD, j, Word::across(load(first + j), load(second + j)));
        for (; j < wide; j += LANES)
          put(line / Word::PER_WORD, j,
              Word::across(load(first + j, line < depth ? count - j : 0),
                           load(second + j, line + 1 < depth ? count - j : 0)));
      }
    });
  }
};

// Brings a part into the cache, a little at each of `steps` calls, while another is multiplied.
class Fetcher {
  const char* line = nullptr;
  Index lines = 0, pitch = 0, bytes = 0, byte = 0, each = 0;

 public:
  Fetcher(const Part& part, Index steps) {
    if (part.count <= 0 || part.depth <= 0) return;
    const Index size = part.tensor.bytes();
    line = part.tensor.data + part.at(0) * size;
    lines = part.lines(), pitch = part.tensor.stride[0] * size, bytes = part.length() * size;
    each = count_of(lines * count_of(bytes, 64), steps);
  }

  INLINE void step() {
    for (Index n = 0; n < each && lines; n++) {
      __builtin_prefetch(line + byte, 0, 2);
      if ((byte += 64) >= bytes) byte = 0, line += pitch, lines--;
    }
  }
};

template <class Word>
class Block {
  static constexpr Index DEPTH = BLOCK_WORDS * Word::PER_WORD;
  Sheet floats{PACKED, DEPTH}, partial{BLOCK_ROWS, BLOCK_COLUMNS};
  Sheet left_rows{BLOCK_ROWS, BLOCK_WORDS}, left_columns{BLOCK_WORDS, BLOCK_ROWS};
  Buffer right{BLOCK_WORDS * BLOCK_COLUMNS}, shifts{BLOCK_COLUMNS}, row_sums{BLOCK_ROWS};

  // The right factor is kept a strip after another. This is the rest of one, from a column.
  static Matrix strip(float* right, size_t column) {
    return {right + column / STRIP * STRIP * BLOCK_WORDS + column % STRIP, STRIP};
  }

  Matrix pack_left(const Part& a, bool sums_rows) {
    const Index deep = round_up(a.depth, PACKED);
    const Tensor& x = a.tensor;
    if (!a.is_depth_last) {
      const Floats ones = Word::across(all(1), all(1));
      auto put = [=, to = Matrix(left_columns), sums = +row_sums](Index k, Index i, Floats words) {
        store(to[k] + i, words);
        if (sums_rows) store(sums + i, Word::add_product(load(sums + i), words, ones));
      };
      a.in_words<Word>(deep, a.count, put);
      return left_columns.transposed();
    }
    if (x.type == Word::TYPE && deep == a.depth && a.count % SUM_ROWS == 0 &&
        x.stride[0] % Word::PER_WORD == 0)  // it is made of words as it lies
      return {reinterpret_cast<float*>(x.data + a.at(0) * 4 / Word::PER_WORD),
              x.stride[0] / Word::PER_WORD};
    for (Index line = 0; line < a.count; line += PACKED) {
      a.read_into(floats, line, deep);
      pack_rows<Word>(floats, left_rows.from(line, 0), PACKED, deep);
    }
    return left_rows;
  }

  void pack_right(const Part& b) {
    const Index deep = round_up(b.depth, PACKED), wide = round_up(b.count, STRIP);
    if (!b.is_depth_last)
      return b.in_words<Word>(deep, wide, [to = +right](Index k, Index j, Floats words) {
        store(strip(to, j)[k], words);
      });
    for (Index line = 0; line < wide; line += PACKED) {
      b.read_into(floats, line, deep);
      pack_transposed<Word>(floats, strip(right, line), PACKED, deep);
    }
  }

  // One tile's share of one run of the depth. The last run writes it out.
  __attribute__((noinline)) void advance(Matrix left, const Part& a, const Part& b, Index i,
                                         Index j, const Tensor& result, bool is_last) {
    Floats sums[SUM_ROWS][SUM_VECTORS];
    const Matrix kept = partial.from(i, j), from = a.start ? kept : Matrix{shifts + j, 0};
    auto each = [&](auto use) ALWAYS_INLINE {
      UNROLLED for (int r = 0; r < SUM_ROWS; r++)
        UNROLLED for (int v = 0; v < SUM_VECTORS; v++) use(sums[r][v], r, v * LANES);
    };
    each([&](Floats& sum, int r, int c) ALWAYS_INLINE { sum = load(from[r] + c); });
    const Index place = result.at(a.first + i, b.first + j), down = result.stride[0];
    for (Index r = 0, size = result.bytes(); is_last && r < SUM_ROWS; r++)
      for (Index byte = 0; byte < STRIP * size; byte += 64)
        __builtin_prefetch(result.data + (place + r * down) * size + byte, 1, 2);
    add_tile<Word>(sums, left.from(i, 0), strip(right, j), count_of(a.depth, Word::PER_WORD));
    if (is_last && i + SUM_ROWS <= a.count && j + STRIP <= b.count)
      return typed(result, place, [&](auto* to) ALWAYS_INLINE {
        each([&](Floats& sum, int r, int c) ALWAYS_INLINE { store(to + r * down + c, sum); });
      });
    each([&](Floats& sum, int r, int c) ALWAYS_INLINE { store(kept[r] + c, sum); });
    for (Index r = 0; is_last && r < least(SUM_ROWS, a.count - i); r++)
      write(result, place + r * down, least(STRIP, b.count - j), kept[r]);
  }

 public:
  // `a` and `b` have their whole depth. The two after them are those of the next block.
  void compute(Part a, Part b, Part next_a, Part next_b, Tensor bias, Tensor result, Tensor sums) {
    const Index depth = a.depth;
    const Index tiles = count_of(a.count, SUM_ROWS) * count_of(b.count, STRIP);
    const bool sums_rows = sums && b.first == 0;
    clear(shifts, BLOCK_COLUMNS);
    clear(row_sums, BLOCK_ROWS);
    if (bias) read(bias, bias.at(b.first), b.count, shifts);
    const Index each = a.is_depth_last ? DEPTH : DEPTH / 2;  // so that its packed copy stays near
    auto run = [=](Part part, Index start) {
      return part.start = start, part.depth = least(each, depth - start), part;
    };
    for (Index start = 0; start < depth; start += each) {
      const bool is_last = start + each >= depth;
      a = run(a, start), b = run(b, start);
      const Matrix left = pack_left(a, sums_rows);
      pack_right(b);
      Fetcher coming_a(is_last ? run(next_a, 0) : run(a, start + each), tiles);
      Fetcher coming_b(is_last ? run(next_b, 0) : run(b, start + each), tiles);
      for (Index top = 0; top < a.count; top += ROWS_PER_PASS)
        for (Index j = 0; j < b.count; j += STRIP)
          for (Index i = top; i < least(top + ROWS_PER_PASS, a.count); i += SUM_ROWS) {
            coming_a.step();
            coming_b.step();
            advance(left, a, b, i, j, result, is_last);
          }
    }
    if (sums_rows) write(sums, a.first, a.count, row_sums);
  }
};

// `a` is [rows, depth] and `b` [columns, depth], unless they are `flipped`. They are multiplied in
// the given `type`. A flipped `a` may have its `sums` [rows] taken.
inline void product(Tensor a, bool is_a_flipped, Tensor b, bool is_b_flipped, Tensor bias,
                    Type type, Tensor result, Tensor sums) {
  const Index rows = result.size[0], columns = result.size[1], depth = a.size[!is_a_flipped];
  const Index across = count_of(columns, BLOCK_COLUMNS);
  const Index width = round_up(count_of(columns, across), STRIP);
  // Threads get equal numbers of blocks, if that leaves the blocks worth their packing.
  Index down = count_of(rows, is_a_flipped ? BLOCK_ROWS / 2 : BLOCK_ROWS);
  while (down * across % threads && down * across < 8 * threads && rows / down > 64) down++;
  const Index height = round_up(count_of(rows, down), SUM_ROWS);
  auto left = [&](Index block) {
    const Index first = block / across * height;
    return Part{a, !is_a_flipped, first, least(height, rows - first), 0, depth};
  };
  auto right = [&](Index block) {
    const Index first = block % across * width;
    return Part{b, !is_b_flipped, first, least(width, columns - first), 0, depth};
  };
  in_turns(down * across, rows * columns * depth / 64, [&](Index n) {
    with_words(type, [&](auto word) {
      static thread_local Block<decltype(word)> block;  // whose pages are slow to come by
      if (left(n).count > 0 && right(n).count > 0)
        block.compute(left(n), right(n), left(n + 1), right(n + 1), bias, result, sums);
    });
  });
}
