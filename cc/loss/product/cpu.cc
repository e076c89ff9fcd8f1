// A head's products, as multiplications of the parts of its arrays that count.
#include "cc/cpu/kernels.h"
#include "cc/cpu/simd.h"

#if JAXLP_ISA != JAXLP_BASELINE

#include "cc/loss/product/cpu_blocks.h"
#include "cc/loss/product/cpu_stream.h"

namespace jaxlp::cpu {
namespace {

using loss::Product;
using loss::ProductArgs;

// Only `used` of an axis's positions count: those in `ids`, or else those from `first` on.
struct Axis {
  int64_t size, used;
  const int32_t* ids;
  int64_t first = 0;
};

// The axes of a row-major array. Tokens, which alone have ids, are never the columns.
struct Layout {
  const Axis* rows;
  const Axis* columns;

  View ViewOf(const void* data, DType dtype) const {
    View view = {};
    view.dtype = dtype;
    view.data = static_cast<char*>(const_cast<void*>(data));
    view.element_bits = 8 * SizeOf(dtype);
    view.row_length = columns->size;
    view.first_row = rows->first;
    view.first_column = columns->first;
    view.row_ids = rows->ids;
    view.rows = {0, rows->used};
    view.columns = {0, columns->used};
    return view;
  }

  View ViewOf(const loss::Factor& factor) const {
    const Quantized& matrix = factor.quantized;
    if (!matrix.Exists()) return ViewOf(factor.data, factor.dtype);
    View view = ViewOf(matrix.codes.data, factor.dtype);
    view.quantized = &matrix;
    view.element_bits = BitsOf(matrix.codes.storage);
    return view;
  }
};

Axis ListKeptTokens(const ProductArgs& args) {
  if (!args.kept) return {args.tokens, args.tokens, nullptr};
  auto* ids = reinterpret_cast<int32_t*>(args.scratch);
  int64_t count = 0;
  for (int32_t token = 0; token < args.tokens; ++token) {
    ids[count] = token;
    count += args.kept[token] != 0;
  }
  return {args.tokens, count, ids};
}

bool HasBf16Values(const loss::Factor& factor) {
  const DType values = factor.rounding == DType::kF32 ? factor.dtype : factor.rounding;
  return values == DType::kBF16;
}

// Writes zeros where the multiplication writes nothing.
void ClearUnused(Pool& pool, const ProductArgs& args, Layout out) {
  const Axis& rows = *out.rows;
  const int64_t row_bytes = out.columns->size * SizeOf(args.out_dtype);
  const int64_t used_bytes = out.columns->used * SizeOf(args.out_dtype);
  if (row_bytes == 0 || (rows.used == rows.size && used_bytes == row_bytes)) return;
  ParallelFor(pool, rows.size, row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const bool used = rows.ids ? args.kept[row] != 0 : row < rows.used;
      const int64_t start = used ? used_bytes : 0;
      memset(static_cast<char*>(args.out) + row * row_bytes + start, 0, row_bytes - start);
    }
  });
}

// Takes a scale for each class out of a head, as a row of them for its logits. That leaves the bare
// codes, which take fewer instructions and which bf16 holds exactly.
Grid TakeScalesOfClasses(ProductArgs& args) {
  Quantized& head = args.right.quantized;
  const Grid scales = head.scales;
  const bool has_one_each = (args.head_transposed ? scales.rows : scales.columns) == 1;
  if (args.result != Product::kLogits || !has_one_each || head.HasZeroPoints()) return {};
  head.scales = {};
  if (args.head_transposed) return scales;
  return {scales.numbers, /*rows=*/1, /*columns=*/scales.rows, scales.width, scales.height};
}

void RunWithLayouts(Pool& pool, ProductArgs args, Layout left, Layout right, Layout out) {
  const Grid class_scales = TakeScalesOfClasses(args);
  if (!args.add) {
    AdviseHugePages(args.out, out.rows->size * out.columns->size * SizeOf(args.out_dtype));
    ClearUnused(pool, args, out);
  }

  const Axis* sum = left.rows == out.rows ? left.columns : left.rows;
  const bool pairs =
      kIsa == Isa::kAvx512Bf16 && HasBf16Values(args.left) && HasBf16Values(args.right);
  const auto packer = [&](const loss::Factor& factor, Layout layout) {
    return Packer(layout.ViewOf(factor), factor.rounding,
                  /*sums_along_rows=*/layout.columns == sum, pairs);
  };
  const Multiplication product = {packer(args.left, left),
                                  packer(args.right, right),
                                  out.ViewOf(args.out, args.out_dtype),
                                  sum->used,
                                  pairs,
                                  args.scale ? *args.scale : 1,
                                  args.add,
                                  class_scales,
                                  args.FirstClass()};

  const loss::ProductScratch scratch(args.tokens, args.depth, args.logits_width);
  LimitedPool workers(pool, scratch.WorkersIn(args.scratch_bytes));
  char* workspaces = args.scratch + scratch.list_bytes;
  const bool reads_head = args.result != Product::kHead;
  if (reads_head && MultiplyInStream(workers, product, workspaces, scratch.worker_bytes)) return;
  MultiplyInBlocks(workers, product, workspaces, scratch.worker_bytes);
}

}  // namespace

template <>
void Run<kIsa>(Pool& pool, const ProductArgs& args) {
  const Axis tokens = ListKeptTokens(args);
  const Axis depth = {args.depth, args.depth, nullptr};
  const Axis classes = {args.width, args.Classes(), nullptr, args.FirstClass()};
  const Axis range = {args.logits_width, args.Classes(), nullptr};
  const Layout hidden = {&tokens, &depth};
  // Arrays share an axis by its address. Only a result has a range, so no sum runs along one.
  const Layout logits = {&tokens, args.class_start ? &range : &classes};
  const Layout head = args.head_transposed ? Layout{&depth, &classes} : Layout{&classes, &depth};

  if (args.result == Product::kLogits) return RunWithLayouts(pool, args, hidden, head, logits);
  if (args.result == Product::kHidden) return RunWithLayouts(pool, args, logits, head, hidden);
  if (!args.head_transposed) return RunWithLayouts(pool, args, logits, hidden, head);
  // The result's rows have to come from the left.
  ProductArgs swapped = args;
  swapped.left = args.right;
  swapped.right = args.left;
  RunWithLayouts(pool, swapped, hidden, logits, head);
}

}  // namespace jaxlp::cpu

#endif
