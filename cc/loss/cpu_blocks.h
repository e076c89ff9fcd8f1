// Parts of rows on the CPU, and their conversion into blocks of floats in L1.
//
// The conversions switch on types at run time, once a block. So a loop over a block is compiled
// once, whatever the types of its operands.
#pragma once

#include "cc/cpu/convert.h"
#include "cc/cpu/memory.h"
#include "cc/cpu/scalar.h"
#include "cc/loss/shaper.h"

// One copy, with no calls inside it. Short rows would feel each closure that is passed in memory.
#define JAXLP_CONVERSION __attribute__((noinline, flatten, unused))

namespace jaxlp::cpu {
namespace {

using loss::Rows;
using M = Arithmetic;

// Columns that are summed lane by lane before they join a row's total.
constexpr int kBlock = 2048;
constexpr int kPrefetchBytes = 8192;

// Columns [begin, begin + length) of a row.
struct Span {
  int32_t row, begin, length;

  JAXLP_INLINE bool Holds(int32_t column) const {
    return begin <= column && column - begin < length;
  }
  JAXLP_INLINE Span First(int32_t count) const { return {row, begin, Min(count, length)}; }
  JAXLP_INLINE Span After(int32_t count) const {
    const int32_t dropped = Min(count, length);
    return {row, begin + dropped, length - dropped};
  }

  // The part that has to be read.
  JAXLP_INLINE Span Live(const Rows& rows) const {
    return First(rows.Skips(row) ? 0 : Max(rows.Classes() - begin, 0));
  }
  JAXLP_INLINE const float* Weights(const Rows& rows) const {
    return rows.class_weights ? rows.Weights(row) + begin : nullptr;
  }
  JAXLP_INLINE void* In(loss::Gradient gradient, const Rows& rows) const {
    return static_cast<char*>(gradient.data) + (rows.Offset(row) + begin) * SizeOf(gradient.dtype);
  }
};

template <typename Body>
JAXLP_INLINE void ForEachBlock(Span span, Body body) {
  for (; span.length > 0; span = span.After(kBlock)) body(span.First(kBlock));
}

// A span's elements in an array with the shape of the logits. The array may be null.
struct Stream {
  DType dtype;
  const void* data;

  JAXLP_INLINE static Stream Of(DType dtype, const void* array, const Rows& rows, Span span) {
    const int64_t offset = (rows.Offset(span.row) + span.begin) * SizeOf(dtype);
    return {dtype, array ? static_cast<const char*>(array) + offset : nullptr};
  }
  JAXLP_INLINE static Stream OfLogits(const Rows& rows, Span span) {
    return Of(rows.dtype, rows.logits, rows, span);
  }

  template <typename T>
  JAXLP_INLINE const T* As() const {
    return static_cast<const T*>(data);
  }
};

// The loops that compute ask for what a stream holds later, so that memory is busy while they run.
class Prefetcher {
 public:
  // A null stream gives way to `otherwise`.
  JAXLP_INLINE explicit Prefetcher(Stream stream, Stream otherwise = {})
      : data_(stream.data ? stream.data : otherwise.data),
        size_(SizeOf(stream.data ? stream.dtype : otherwise.dtype)) {}

  JAXLP_INLINE void After(int64_t index) const { Prefetch(data_, index * size_ + kPrefetchBytes); }

 private:
  const void* data_;
  int64_t size_;
};

// It has room for a vector of padding.
struct Floats {
  alignas(Vec) float at[kBlock + kLanes];

  // A whole vector, because a narrower store would stall the load that follows.
  JAXLP_INLINE void Set(int index, float value) {
    float* vector = at + index / kLanes * kLanes;
    Store(vector, LaneIndex() == index % kLanes ? M::Splat(value) : Load(vector));
  }
};

template <typename Count>
JAXLP_INLINE Vec WeightsAt(const float* weights, int64_t index, Count count) {
  return weights ? Load(weights + index, count) : Keep(M::Splat(1), count, 0);
}

// Calls `body(index, values)` for whole vectors that cover [0, length). The last overlaps the one
// before it, or if it is the only one repeats the last value.
template <typename T, typename Body>
JAXLP_INLINE void ReadVectors(const T* from, int length, Body body) {
  if (length == 0) return;
  T repeated[kLanes];
  if (length < kLanes) {
    for (int i = 0; i < kLanes; ++i) repeated[i] = from[Min(i, length - 1)];
    from = repeated;
  }
  const int64_t last = Max(length - kLanes, 0);
#pragma GCC unroll 2
  for (int64_t i = 0; i < last; i += kLanes) body(i, Load(from + i));
  body(last, Load(from + last));
}

// Fills the last vector with zeros. A null stream is all zeros.
JAXLP_CONVERSION void Widen(Stream from, int length, Floats& to) {
  if (!from.data) return void(memset(to.at, 0, RoundUp(length, kLanes) * sizeof(float)));
  WithType(from.dtype, [&](auto type) JAXLP_INLINE_LAMBDA {
    ReadVectors(from.As<decltype(type)>(), length,
                [&](int64_t i, Vec values) JAXLP_INLINE_LAMBDA { Store(to.at + i, values); });
  });
  Store(to.at + length, Vec{});
}

// Writes u, with -inf to fill the last vector, and returns the largest, which is never NaN.
template <typename T, typename Shape, typename Slopes>
JAXLP_INLINE float ShapeInto(const T* logits, int length, Shape shape, Floats& u, Slopes slopes) {
  Vec top = M::Splat(-kInfinity), other_top = top;
  ReadVectors(logits, length, [&](int64_t i, Vec x) JAXLP_INLINE_LAMBDA {
    const loss::Logit<Vec> logit = shape(x);
    Store(u.at + i, logit.u);
    if constexpr (!std::is_null_pointer_v<Slopes>) Store(slopes->at + i, logit.slope);
    const Vec raised = Max(top, logit.u);  // Taking turns halves the chain of dependencies.
    top = other_top, other_top = raised;
  });
  Store(u.at + length, M::Splat(-kInfinity));
  if constexpr (!std::is_null_pointer_v<Slopes>) Store(slopes->at + length, Vec{});
  return MaxOfLanes(Max(top, other_top));
}

// The same for any logits. If the rows are shaped and `slopes` is not null, it gets du / dx.
JAXLP_CONVERSION float Shape(const Rows& rows, Stream logits, int length, Floats& u,
                             Floats* slopes) {
  return WithType(logits.dtype, [&](auto type) JAXLP_INLINE_LAMBDA {
    const auto* stored = logits.As<decltype(type)>();
    if (!rows.IsShaped()) return ShapeInto(stored, length, loss::Unshaped<M>(rows), u, nullptr);
    const loss::Shaper<M> shape(rows);
    return slopes ? ShapeInto(stored, length, shape, u, slopes)
                  : ShapeInto(stored, length, shape, u, nullptr);
  });
}

// Multiplies whole vectors of `values`, but reads no factor after `length`.
[[maybe_unused]] void MultiplyBy(const float* factors, int length, float* values) {
  ForEachVector(0, length, [=](int64_t i, auto count) {
    Store(values + i, Load(values + i) * Load(factors + i, count));
  });
}

constexpr int kShortestWrite = 2 * kLanes;

// Stores `value_at(index)` for pairs of vectors that cover [0, length), which is at least
// kShortestWrite. Each pair waits until the next has been computed. So its rounding does not
// lengthen that chain of dependencies, and the last can overlap the one before even if `value_at`
// reads `out`.
template <typename Out, typename ValueAt>
JAXLP_INLINE void WriteVectors(Out* out, int64_t length, ValueAt value_at) {
  const int64_t last = length - kShortestWrite;
  Vec first = {}, second = {};
  for (int64_t waiting = -kShortestWrite; waiting < last; waiting += kShortestWrite) {
    const int64_t i = Min(waiting + kShortestWrite, last);
    const Vec next_first = value_at(i), next_second = value_at(i + kLanes);
    if (waiting >= 0) StoreTwo(out + waiting, first, second);
    first = next_first;
    second = next_second;
  }
  StoreTwo(out + last, first, second);
}

// Stores `value_at(index)` for [0, length). The last vector that it is asked for may reach past the
// end.
template <typename ValueAt>
JAXLP_INLINE void WriteBlock(DType dtype, void* to, int length, ValueAt value_at) {
  WithType(dtype, [&](auto type) JAXLP_INLINE_LAMBDA {
    auto* out = static_cast<decltype(type)*>(to);
    const int64_t last = length - kShortestWrite;
    if (last < 0) {
      for (int i = 0; i < length; i += kLanes) Store(out + i, value_at(i), Min(length - i, kLanes));
      return;
    }
    for (int64_t i = 0; i < last; i += kShortestWrite)
      StoreTwo(out + i, value_at(i), value_at(i + kLanes));
    StoreTwo(out + last, value_at(last), value_at(last + kLanes));
  });
}

JAXLP_CONVERSION void Narrow(const Floats& from, int length, DType dtype, void* to) {
  WriteBlock(dtype, to, length, [&](int64_t i) JAXLP_INLINE_LAMBDA { return Load(from.at + i); });
}

JAXLP_INLINE void StoreOne(DType dtype, void* array, int64_t index, float value) {
  WithType(dtype, [&](auto type) JAXLP_INLINE_LAMBDA {
    const auto rounded = Round(type, M::Splat(value));
    memcpy(static_cast<decltype(type)*>(array) + index, &rounded, sizeof(type));
  });
}

JAXLP_INLINE void ZeroFrom(int64_t begin, int64_t end, DType dtype, void* array) {
  if (begin < end)
    memset(static_cast<char*>(array) + begin * SizeOf(dtype), 0, (end - begin) * SizeOf(dtype));
}

}  // namespace
}  // namespace jaxlp::cpu
