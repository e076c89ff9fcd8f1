// One step of SGD, Adagrad or Adam, shared by the back ends. See base/polynomial.h for `M`.
//
// A gradient or a new moment that is not finite makes the stepped weight not finite. So a sink
// tests only that weight, once rounded. If it fails, the element and its moments stay as they are,
// or with `row_wise` the whole row.
//
// jaxlp/_rows/tables/optimizers.py has the same rule in Python.
#pragma once

#include "cc/base/portable.h"

namespace jaxlp::rows {

// At each step it becomes `decay * moment + gain * term`.
struct Moment {
  float* data;  // Null if the optimizer has none.
  float decay, gain;

  template <typename M, typename Real = typename M::Real>
  JAXLP_INLINE Real Stepped(Real moment, Real term) const {
    return M::Fma(M::Splat(decay), moment, gain * term);
  }
};

// What changes from step to step.
struct Factors {
  float rate, first_correction, second_correction, weight_decay;
};

struct Optimizer {
  Moment first;   // [rows, width], of the gradient, whose place it then takes.
  Moment second;  // [rows, width], of its square. The root divides the update.
  bool row_wise;  // `second` is [rows] instead, from the mean of the squares.
  float eps;

  // What multiplies the update, given the stepped second moment. NaN if that is not finite.
  template <typename M, typename Real = typename M::Real>
  JAXLP_INLINE Real Scale(Factors factors, Real second_moment) const {
    const Real root = M::Sqrt(factors.second_correction * second_moment) + eps;
    const Real one_or_nan = M::Fma(Real{}, second_moment, M::Splat(1));
    return root == 0 ? Real{} : M::Divide(one_or_nan, root);
  }

  // The stepped weight. It also steps the moments that this element has to itself. Without a second
  // moment of its own, it takes its row's `scale`.
  template <typename M, typename Real = typename M::Real>
  JAXLP_INLINE Real Step(Factors factors, Real gradient, Real scale, Real weight,
                         Real& first_moment, Real& second_moment) const {
    Real update = gradient;
    if (first.data) {
      first_moment = first.Stepped<M>(first_moment, gradient);
      update = factors.first_correction * first_moment;
    }
    if (HasSecondOfEachElement()) {
      second_moment = second.Stepped<M>(second_moment, gradient * gradient);
      scale = Scale<M>(factors, second_moment);
    }
    update *= scale;
    if (factors.weight_decay != 0) update = M::Fma(M::Splat(factors.weight_decay), weight, update);
    return M::Fma(M::Splat(-factors.rate), update, weight);
  }

  JAXLP_INLINE bool HasSecondOfEachElement() const { return second.data && !row_wise; }
};

}  // namespace jaxlp::rows
