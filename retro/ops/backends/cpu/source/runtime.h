// What every kernel needs: tensor views, reading and writing rows as fp32, parallel loops, and
// unpacking the arguments that calls.py passes.
#pragma once

#include <omp.h>

#include <atomic>
#include <memory>
#include <vector>

#include "simd.h"

enum Type : Index { FLOAT, BFLOAT, HALF, BOOL, LONG };  // as in calls.py

struct Tensor {
  char* data;  // null for None
  Type type;
  Index dimensions;
  const Index *size, *stride;

  explicit operator bool() const { return data; }
  Index bytes() const { return type == FLOAT ? 4 : 2; }  // of a floating value
  Index width() const { return size[dimensions - 1]; }
  Index step() const { return stride[dimensions - 1]; }

  template <class T>
  T* as(Index offset = 0) const { return reinterpret_cast<T*>(data) + offset; }

  // Returns the offset of an element, from its leading indexes.
  template <class... Indexes>
  Index at(Indexes... indexes) const {
    Index offset = 0, dimension = 0;
    return ((offset += indexes * stride[dimension++]), ...);
  }

  // Returns the number of rows, where a row is a run along the last dimension.
  Index rows() const {
    Index count = 1;
    for (Index d = 0; d < dimensions - 1; d++) count *= size[d];
    return count;
  }

  // Returns the offset at which a row begins.
  Index row(Index number) const {
    Index offset = 0;
    for (Index d = dimensions - 2; d > 0; d--) {
      offset += number % size[d] * stride[d];
      number /= size[d];
    }
    return offset + number * stride[0];
  }
};

// Calls `use` with a pointer of the tensor's own floating type.
template <class Use>
INLINE void dispatch_dtype(const Tensor& x, Index offset, Use use) {
  if (x.type == FLOAT) use(x.as<float>(offset));
  else if (x.type == BFLOAT) use(x.as<BFloat>(offset));
  else use(x.as<Half>(offset));
}

constexpr Index PAGE_BYTES = 4096;  // the hardware prefetcher stops at the end of a page

// Reads `count` values into `row` as fp32, padded with zeros to a whole vector. Kernels compute on
// such rows, which stay in L1, so one implementation serves every dtype. Memory that lies `ahead`
// bytes further on is prefetched meanwhile.
inline void read(const Tensor& x, Index offset, Index count, float* row, Index ahead = PAGE_BYTES) {
  auto widen = [=, step = x.step()](auto* from) {
    Index i = 0;
    for (; step == 1 && i + LANES <= count; i += LANES) {
      __builtin_prefetch(reinterpret_cast<const char*>(from + i) + ahead);
      store(row + i, load(from + i));
    }
    for (; i < count; i += LANES) store(row + i, gather(from + i * step, count - i, step));
  };
  x.type == BOOL ? widen(x.as<bool>(offset)) : dispatch_dtype(x, offset, widen);
}

// Writes `count` values of `row` in the dtype of `x`, whose rows must be contiguous.
inline void write(const Tensor& x, Index offset, Index count, const float* row) {
  dispatch_dtype(x, offset, [=](auto* to) {
    Index i = 0;
    for (; i + LANES <= count; i += LANES) {
      __builtin_prefetch(reinterpret_cast<char*>(to + i) + PAGE_BYTES, 1);
      store(to + i, load(row + i));
    }
    if (i == count) return;
    std::remove_pointer_t<decltype(to)> rest[LANES];
    store(rest, load(row + i));
    std::memcpy(to + i, rest, (count - i) * sizeof *to);
  });
}

// Writes like `write`, but with non-temporal stores if `x` is too large for any cache. It may
// overwrite `row`. Call `finish_streaming` before another thread reads the result.
inline void stream(const Tensor& x, Index offset, Index count, float* row) {
#if VECTOR_BITS > 128
  const Index size = x.bytes(), bytes = count * size;
  char* to = x.data + offset * size;
  if (x.size[0] * x.stride[0] * size > 32 << 20 && (Index(to) | bytes) % 64 == 0) {
    Tensor narrow = x;
    narrow.data = reinterpret_cast<char*>(row);
    if (x.type != FLOAT) write(narrow, 0, count, row);
    for (Index i = 0; i < bytes; i += 32)
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i), load_as<__m256i>(narrow.data + i));
    return;
  }
#endif
  write(x, offset, count, row);
}

inline void finish_streaming() { std::atomic_thread_fence(std::memory_order_seq_cst); }

// Uninitialised floats, with room for one vector to run past their end.
class Buffer {
  std::unique_ptr<Floats[]> vectors;

 public:
  explicit Buffer(Index count) : vectors(new Floats[ceil_div(count, LANES) + 1]) {}
  operator float*() const { return reinterpret_cast<float*>(vectors.get()); }
};

inline void clear(float* values, Index count) { std::memset(values, 0, count * sizeof *values); }

inline thread_local int threads = 1;
constexpr Index GRAIN_SIZE = 32768;  // a loop that touches fewer values stays on one thread

// Calls `work(first, end, thread)` once on each thread, with an equal share of `count` items.
// `values` estimates how many values the whole loop touches.
template <class Work>
void parallel_for(Index count, Index values, Work work) {
  if (threads == 1 || count < 2 || values < GRAIN_SIZE) return work(0, count, 0);
#pragma omp parallel num_threads(threads)
  {
    Index thread = omp_get_thread_num(), team = omp_get_num_threads();
    work(count * thread / team, count * (thread + 1) / team, thread);
  }
}

// Calls `work(item)` for each of `count` items, with work stealing: items and cores differ in
// speed, so a thread that has finished its own share helps with the others.
template <class Work>
void parallel_for_dynamic(Index count, Index values, Work work) {
  struct alignas(64) Share { std::atomic<Index> next; Index end; };
  const Index team = values < GRAIN_SIZE ? 1 : max(1, min(threads, count));
  std::vector<Share> shares(team);
  for (Index n = 0; n < team; n++)
    shares[n].next = count * n / team, shares[n].end = count * (n + 1) / team;
#pragma omp parallel num_threads(threads) if (team > 1)
  for (Index turn = 0; turn < team; turn++) {
    Share& share = shares[(omp_get_thread_num() + turn) % team];
    for (Index item; (item = share.next++) < share.end;) work(item);
  }
}

// Decodes one argument, and advances `slots` past it. calls.py describes the encoding.
template <class T>
T next_argument(const Index*& slots) {
  if constexpr (std::is_same_v<T, Tensor>) {
    const Index *start = slots, dimensions = slots[2];
    slots += 3 + 2 * dimensions;
    char* data = reinterpret_cast<char*>(start[0]);
    return {data, Type(start[1]), dimensions, start + 3, start + 3 + dimensions};
  } else if constexpr (std::is_floating_point_v<T>) {
    return load_as<double>(slots++);
  } else {
    return T(*slots++);
  }
}

template <class... Arguments>
void invoke(void (*kernel)(Arguments...), const Index* slots) {
  struct InOrder {  // braces, unlike a call, evaluate from left to right
    InOrder(void (*kernel)(Arguments...), Arguments... arguments) { kernel(arguments...); }
  };
  threads = *slots++;
  InOrder{kernel, next_argument<Arguments>(slots)...};
}

// Exports a kernel as the C function retro_<kernel>.
#define EXPORT(kernel) \
  extern "C" __attribute__((visibility("default"))) void retro_##kernel(const Index* slots) { \
    invoke(kernel, slots); \
  }
