// From the operands of a quantized matrix to what the kernels read.
#pragma once

#include <numeric>

#include "cc/ffi/operands.h"

namespace jaxlp::ffi {

// The matrices of a stack lie end to end, and so do their grids.
inline Grid DecodeGrid(const Operand& grid, const Operand& codes, const char* name) {
  const int32_t rows = grid.Leading(1), columns = grid.FromEnd(0);
  const int32_t all_rows = codes.Leading(1), all_columns = codes.FromEnd(0);
  Require(grid.Size() > 0 && all_rows % rows == 0 && all_columns % columns == 0, name,
          "have sizes that divide those of the codes");
  return {grid.AnyNumbers(), rows, columns, BlockSize::Of(all_rows / rows),
          BlockSize::Of(all_columns / columns)};
}

// An operand that may be quantized. If it holds codes, the next two are its scales and zero points.
class Matrices {
 public:
  Matrices(Operands& call, const char* name) : values(call.Input(name)) {
    if (!values.HoldsCodes()) return;
    const Operand scales = call.Input("scales"), zero_points = call.Input("zero_points");
    quantized.codes = values.AnyNumbers();
    quantized.width = values.FromEnd(0);
    quantized.run = 1;
    if (values.Size() == 0) return;
    quantized.scales = DecodeGrid(scales, values, "scales");
    if (zero_points.Size() > 0)
      quantized.zero_points = DecodeGrid(zero_points, values, "zero_points");
    quantized.run = std::gcd(quantized.scales.width.size, quantized.zero_points.width.size);
  }

  // Any other operand.
  explicit Matrices(const Operand& floats) : values(floats) { floats.FloatType(); }

  // Quantized elements count as f32.
  DType Type() const { return quantized.Exists() ? DType::kF32 : values.FloatType(); }

  // Null if they are quantized.
  void* Floats(int32_t rows, int32_t width) const {
    if (!quantized.Exists()) return values.Matrix(Type(), rows, width);
    values.RequireShape(rows, width);
    return nullptr;
  }

  Operand values;
  Quantized quantized = {};
};

}  // namespace jaxlp::ffi
