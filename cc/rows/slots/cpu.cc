// The embedding kernels that handle each slot by itself, on the CPU.
#include "cc/cpu/convert.h"
#include "cc/cpu/kernels.h"
#include "cc/cpu/memory.h"
#include "cc/rows/cpu_dot.h"
#include "cc/rows/math.h"
#include "cc/rows/slots/cpu_copy.h"
#include "cc/rows/slots/cpu_read.h"

namespace jaxlp::cpu {
namespace {

using namespace rows;

template <typename T>
JAXLP_INLINE void PrefetchAhead(const Side& side, int64_t slot, int64_t end) {
  const int32_t row = side.Row(Min(slot + RowsAhead(side.RowBytes()), end - 1));
  if (row >= 0) RowReader<T>::Prefetch(side, row);
}

template <typename In, typename Out>
void GatherRows(const GatherArgs& args, int64_t begin, int64_t end) {
  const Side from = args.from;
  const RowCopier copier(args.out, args.slots * from.RowBytes(), from.RowBytes());
  const int64_t ahead = copier.RowsAhead();
  for (int64_t slot = begin; slot < end; ++slot) {
    Out* to = static_cast<Out*>(args.out) + slot * from.width;
    if (const int32_t row = from.Row(slot); row < 0) {
      const Vec filler = Arithmetic::Splat(row == kBadId ? args.bad_value : 0);
      ForEachVector(0, from.width, [&](int64_t i, auto count) { Store(to + i, filler, count); });
    } else if constexpr (std::is_same_v<In, Out>) {
      const int32_t upcoming = Max(from.Row(Min(slot + ahead, end - 1)), 0);
      copier.Copy(to, from.At<In>(row), from.At<In>(upcoming));
    } else {
      PrefetchAhead<In>(from, slot, end);
      RowReader<In> values(from, row);
      ForEachVector(0, from.width,
                    [&](int64_t i, auto count) { Store(to + i, values.At(i, count), count); });
    }
  }
}

template <typename In>
void FindShrinks(const ShrinkArgs& args, int64_t begin, int64_t end) {
  const Side from = args.from;
  for (int64_t slot = begin; slot < end; ++slot) {
    PrefetchAhead<In>(from, slot, end);
    const int32_t row = from.Row(slot);
    const auto squares = [&](float unit) {
      RowReader<In> values(from, row);
      return SumAlongRow(from.width, [&](int64_t i, auto count, Vec sum) {
        const Vec x = values.At(i, count) * unit;
        return Arithmetic::Fma(x, x, sum);
      });
    };
    args.out[slot] = ShrinkOf(row >= 0 ? SumOfSquares(squares) : 0, args.max_norm);
  }
}

template <typename Left, typename Right>
JAXLP_INLINE float DotOfRows(const Side& left, int32_t left_row, const Side& right,
                             int32_t right_row) {
  RowReader<Left> a(left, left_row);
  RowReader<Right> b(right, right_row);
  return SumAlongRow(left.width, [&](int64_t i, auto count, Vec sum) JAXLP_INLINE_LAMBDA {
    return Arithmetic::Fma(a.At(i, count), b.At(i, count), sum);
  });
}

template <typename Visitor>
void WithSourceAndType(const Side& source, DType dtype, Visitor visit) {
  WithSourceType(source, [&](auto a) { WithType(dtype, [&](auto b) { visit(a, b); }); });
}

template <typename Left, typename Right>
void DotRows(const DotArgs& args, int64_t begin, int64_t end) {
  const Side left = args.left, right = args.right;
  for (int64_t slot = begin; slot < end; ++slot) {
    PrefetchAhead<Left>(left, slot, end);
    PrefetchAhead<Right>(right, slot, end);
    const int32_t a = left.Row(slot);
    const int32_t b = right.Row(slot);
    args.out[slot] = a >= 0 && b >= 0 ? DotOfRows<Left, Right>(left, a, right, b) : 0;
  }
}

}  // namespace

template <Isa>
void Run(Pool& pool, const GatherArgs& args) {
  const int64_t row_bytes = int64_t{args.from.width} * SizeOf(args.out_dtype);
  if (row_bytes == 0) return;
  AdviseHugePages(args.out, args.slots * row_bytes);
  WithSourceAndType(args.from, args.out_dtype, [&](auto in, auto out) {
    ParallelFor(pool, args.slots, row_bytes + kCacheLine, [&](int64_t begin, int64_t end) {
      GatherRows<decltype(in), decltype(out)>(args, begin, end);
    });
  });
}

template <Isa>
void Run(Pool& pool, const DotArgs& args) {
  WithSourceAndType(args.left, args.right.dtype, [&](auto left, auto right) {
    ParallelFor(pool, args.slots, args.left.RowBytes() + kCacheLine,
                [&](int64_t begin, int64_t end) {
                  DotRows<decltype(left), decltype(right)>(args, begin, end);
                });
  });
}

template <Isa>
void Run(Pool& pool, const ShrinkArgs& args) {
  WithSourceType(args.from, [&](auto in) {
    ParallelFor(pool, args.slots, args.from.RowBytes() + kCacheLine,
                [&](int64_t begin, int64_t end) { FindShrinks<decltype(in)>(args, begin, end); });
  });
}

template void Run<kIsa>(Pool&, const GatherArgs&);
template void Run<kIsa>(Pool&, const DotArgs&);
template void Run<kIsa>(Pool&, const ShrinkArgs&);

}  // namespace jaxlp::cpu
