// The linear loss on CPUs with bf16 dot products.
#include "cc/cpu/kernels.h"
#include "cc/cpu/simd.h"

#if JAXLP_ISA == JAXLP_AVX512_BF16

#include "cc/loss/cpu_gradient.h"
#include "cc/loss/cpu_matmul.h"
#include "cc/loss/cpu_sums.h"

namespace jaxlp::cpu {
namespace {

using loss::kWave;
using loss::Scratch;

constexpr int64_t kColumns = loss::kLogitsBlock;
// Tokens whose logits are multiplied at once, and are then still in L2 for their sums.
constexpr int64_t kTokenGroup = 192;
// Every task here is worth a thread.
constexpr int64_t kTaskBytes = 1 << 20;

template <typename Body>
void ForEachTask(Pool& pool, int64_t count, Body body) {
  ParallelFor(pool, count, kTaskBytes, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t task = begin; task < end; ++task) body(task, worker);
  });
}

// What both directions work on, without the skipped tokens at its end or the padding of the head.
struct Chunk : loss::Projection {
  const loss::Rows& rows;
  int64_t tokens, classes;
  Scratch layout;

  Chunk(const loss::Projection& projection, const loss::Rows& rows)
      : Projection(projection),
        rows(rows),
        tokens(rows.count),
        classes(rows.Classes()),
        layout(rows.count, depth, rows.width) {
    while (tokens > 0 && rows.Skips(tokens - 1)) --tokens;
  }

  Matrix Hidden() const { return {hidden, depth, tokens, depth}; }
  // From one class and one hidden unit on.
  Matrix Head(int64_t column, int64_t unit) const {
    return head_transposed ? Matrix{head, rows.width, depth, classes}.From(unit, column)
                           : Matrix{head, depth, classes, depth}.From(column, unit);
  }
  float* Logits(int64_t column, int64_t token) const {
    return logits + column * rows.count + token * kColumns;
  }
  // As `loss::LabelLogit`.
  float LabelLogit(int32_t token) const {
    const int32_t label = rows.labels[token];
    if (rows.Skips(token) || !rows.IsClass(label)) return -kInfinity;
    const int64_t index = label % kColumns;
    return loss::Shaper<Scalar>(rows)(Logits(label - index, token)[index]).u;
  }

  template <typename T>
  T* ScratchAt(int64_t bytes) const {
    return reinterpret_cast<T*>(scratch + bytes);
  }
};

// What a label as the pivot needs of the `Partial` of one token and one block.
struct BlockSums {
  float max, rest, gap, weight;

  static BlockSums Of(const Partial<false>& partial) {
    const auto& sums = partial.sums;
    return {partial.max, sums[loss::kRest], sums[loss::kGap], sums[loss::kWeight]};
  }
  Partial<false> AsPartial() const {
    Partial<false> partial = {max};
    partial.sums[loss::kRest] = rest;
    partial.sums[loss::kGap] = gap;
    partial.sums[loss::kWeight] = weight;
    return partial;
  }
};
static_assert(sizeof(BlockSums) == Scratch::kPartialBytes);

void ForwardBlock(const loss::ForwardArgs& args, const Chunk& chunk, int32_t column, int worker,
                  BlockSums* partials) {
  const Panels head = {chunk.ScratchAt<uint32_t>(worker * Scratch::kPerWorker), kPass / 2};
  const int32_t length = Min(kColumns, chunk.classes - column);
  for (int64_t unit = 0; unit < chunk.depth; unit += kPass) {
    head.Pack(chunk.Head(column, unit), !chunk.head_transposed, Min(kPass, chunk.depth - unit),
              length);
    for (int64_t first = 0; first < chunk.tokens; first += kTokenGroup) {
      const Matrix hidden = chunk.Hidden().From(first, unit).First(kTokenGroup, kPass);
      Multiply(hidden, head, {chunk.Logits(column, first), kColumns, length}, /*add=*/unit > 0);
      if (unit + kPass < chunk.depth) continue;
      for (int32_t token = first; token < first + hidden.rows; ++token) {
        float* logits = chunk.Logits(column, token);
        ForEachVector(0, args.bias ? length : 0, [&](int64_t i, auto count) {
          Store(logits + i, Load(logits + i, count) + Load(args.bias + column + i, count), count);
        });
        Partial<false> partial;
        const Sources sources = {{DType::kF32, logits}};
        if (!chunk.rows.Skips(token))
          AddBlock(args.loss.softmax, {token, column, length}, sources, /*kept=*/nullptr, partial);
        partials[token] = BlockSums::Of(partial);
      }
    }
  }
}

void Forward(Pool& pool, const loss::ForwardArgs& args) {
  const Chunk chunk(args.projection, args.loss.softmax.rows);
  const int64_t blocks = chunk.tokens > 0 ? CeilDiv(chunk.classes, kColumns) : 0;
  auto* partials = chunk.ScratchAt<BlockSums>(chunk.layout.partials);
  AdviseHugePages(chunk.logits, blocks * kColumns * chunk.rows.count * sizeof(float));
  AdviseHugePages(chunk.scratch, chunk.layout.bytes);
  ForEachTask(pool, blocks, [&](int64_t block, int worker) {
    ForwardBlock(args, chunk, block * kColumns, worker, partials + block * chunk.tokens);
  });
  ParallelFor(pool, chunk.rows.count, blocks * kCacheLine, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const SumSet set = args.loss.softmax.Wanted();
      const float s = chunk.rows.RowScale(token);
      Partial<false> total;
      for (int64_t block = 0; block < blocks && token < chunk.tokens; ++block)
        total.Merge(set, s, partials[block * chunk.tokens + token].AsPartial());
      loss::WriteRow(args.loss, token, total, chunk.LabelLogit(token));
    }
  });
}

class Backward {
 public:
  explicit Backward(const loss::BackwardArgs& args)
      : args_(args),
        chunk_(args.projection, args.loss.softmax.rows),
        hidden_panels_{chunk_.ScratchAt<uint32_t>(chunk_.layout.hidden),
                       RoundUp(chunk_.tokens, 32) / 2},
        head_panels_{chunk_.ScratchAt<uint32_t>(chunk_.layout.head), kWave / 2} {}

  template <typename Shape>
  void Run(Pool& pool, Shape shape) {
    const int64_t width = chunk_.rows.width, depth = chunk_.depth;
    AdviseHugePages(chunk_.scratch, chunk_.layout.bytes);
    if (args_.hidden_gradient)
      memset(args_.hidden_gradient, 0, chunk_.rows.count * depth * sizeof(float));
    if (args_.head_gradient) {
      AdviseHugePages(args_.head_gradient, width * depth * sizeof(float));
      if (chunk_.head_transposed) {
        transposed_hidden_ =
            Transposed(chunk_.Hidden(), chunk_.ScratchAt<BF16>(chunk_.layout.hidden));
      } else {
        hidden_panels_.Pack(chunk_.Hidden(), /*transposed=*/false, chunk_.tokens, depth);
      }
    }
    for (int64_t wave = 0; wave < width; wave += kWave) {
      const int64_t length = Min(kWave, width - wave);
      ForEachTask(pool, CeilDiv(length, kColumns), [&](int64_t block, int worker) {
        RunBlock(shape, wave + block * kColumns, worker);
      });
      if (args_.hidden_gradient) AddToHiddenGradient(pool, length);
    }
  }

 private:
  BF16* GradientAt(int64_t token, int64_t column) const {
    return chunk_.ScratchAt<BF16>(chunk_.layout.gradient) + token * Scratch::kGradientStride +
           column % kWave;
  }
  Matrix Gradient(int64_t column, int64_t length) const {
    return {GradientAt(0, column), Scratch::kGradientStride, chunk_.tokens, length};
  }

  // Zeros follow the last class.
  template <typename Shape>
  void WriteGradient(Shape, Span span) const {
    const Rows& rows = chunk_.rows;
    const SumSet pulled = args_.loss.Pulled();
    const auto cotangents = Cotangents::Read(args_.loss.cotangents, rows, args_.loss.max, span.row);
    const float *logits = chunk_.Logits(span.begin, span.row), *weights = span.Weights(rows);
    BF16* gradient = GradientAt(span.row, span.begin);
    const auto write_vectors = [&](Span live) {
      const Elements elements = {
          live.length, logits, weights, /*targets=*/nullptr, {DType::kF32, logits}};
      PullLoop::For<float, BF16, Shape>(pulled).run(rows, InEachLane(cotangents, pulled), elements,
                                                    gradient);
    };
    const auto of_class = [&](int32_t column, bool is_pivot) {
      const int32_t index = column - span.begin;
      return GradientOfClass(rows, pulled, cotangents,
                             {logits[index], weights ? weights[index] : 1}, is_pivot);
    };
    WriteSpan(rows, span, rows.labels[span.row], DType::kBF16, gradient, write_vectors, of_class);
  }

  template <typename Shape>
  void RunBlock(Shape shape, int32_t column, int worker) const {
    for (int32_t token = 0; token < chunk_.tokens; ++token)
      WriteGradient(shape, {token, column, kColumns});
    const Matrix gradient = Gradient(column, Min<int64_t>(kColumns, chunk_.rows.width - column));
    if (args_.bias_gradient) WriteBiasGradient(gradient, column);
    if (args_.head_gradient) AddToHeadGradient(gradient, column, worker);
    if (args_.hidden_gradient) {
      head_panels_.From(column % kWave / 2, 0)
          .Pack(chunk_.Head(column, 0), chunk_.head_transposed, kColumns, chunk_.depth);
    }
  }

  void WriteBiasGradient(Matrix gradient, int64_t column) const {
    ForEachVector(0, gradient.columns, [&](int64_t i, auto count) {
      Vec sum = {};
      for (int64_t token = 0; token < gradient.rows; ++token)
        sum += Load(gradient.From(token, i).data);
      Store(args_.bias_gradient + column + i, sum, count);
    });
  }

  void AddToHeadGradient(Matrix gradient, int64_t column, int worker) const {
    const int64_t own = worker * Scratch::kPerWorker, depth = chunk_.depth;
    for (int64_t first = 0; first == 0 || first < gradient.rows; first += kPass) {
      const Matrix part = gradient.From(first, 0).First(kPass, kColumns);
      const bool add = args_.add_to_head_gradient || first > 0;
      if (chunk_.head_transposed) {
        const Panels panels = {chunk_.ScratchAt<uint32_t>(own), kPass / 2};
        panels.Pack(part, /*transposed=*/false, part.rows, part.columns);
        Multiply(transposed_hidden_.From(0, first).First(depth, kPass), panels,
                 {args_.head_gradient + column, chunk_.rows.width, part.columns}, add);
      } else {
        Multiply(Transposed(part, chunk_.ScratchAt<BF16>(own)), hidden_panels_.From(first / 2, 0),
                 {args_.head_gradient + column * depth, depth, depth}, add);
      }
    }
  }

  void AddToHiddenGradient(Pool& pool, int64_t length) const {
    const int64_t depth = chunk_.depth, panels = CeilDiv(depth, kPanel);
    ForEachTask(pool, CeilDiv(chunk_.tokens, kTokenGroup) * panels, [&](int64_t task, int) {
      const int64_t first = task / panels * kTokenGroup, unit = task % panels * kPanel;
      Multiply(Gradient(0, length).From(first, 0).First(kTokenGroup, kWave),
               head_panels_.From(0, unit),
               {args_.hidden_gradient + first * depth + unit, depth, Min(kPanel, depth - unit)},
               /*add=*/true);
    });
  }

  const loss::BackwardArgs& args_;
  Chunk chunk_;
  Panels hidden_panels_, head_panels_;
  Matrix transposed_hidden_ = {};
};

}  // namespace

void RunWithBf16Products(Pool& pool, const loss::ForwardArgs& args) { Forward(pool, args); }

void RunWithBf16Products(Pool& pool, const loss::BackwardArgs& args) {
  loss::WithShaper<M>(args.loss.softmax.rows, [&](auto shape) { Backward(args).Run(pool, shape); });
}

}  // namespace jaxlp::cpu

#endif
