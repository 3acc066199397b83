// The series and the branches that formulas on floats need.

#include "Real.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace kiln::elementary {

Real sumSeries(Real x, int termsOfF32, int termsOfF64,
               function_ref<double(int)> coefficient) {
  int last = (x.isDouble() ? termsOfF64 : termsOfF32) - 1;
  Real sum = x.of(coefficient(last));
  for (int k = last - 1; k >= 0; --k)
    sum = fma(sum, x, coefficient(k));
  return sum;
}

/// Takes off each high term with a multiple of the Chebyshev polynomial of its
/// degree, which is the smallest on the interval with that leading term.
Real sumEconomised(Real x, double limit, int termsOfF32, int termsOfF64,
                   function_ref<double(int)> coefficient) {
  constexpr int kAllTerms = 32;
  auto terms = llvm::map_to_vector(llvm::seq(kAllTerms), coefficient);
  for (int n = kAllTerms - 1; n >= (x.isDouble() ? termsOfF64 : termsOfF32);
       --n) {
    double part = terms[n];
    for (int k = n; k > 0; --k) {
      part *= -limit * k * (2 * k - 1) / (2.0 * (n + k - 1) * (n - k + 1));
      terms[k - 1] -= part;
    }
  }
  return sumSeries(x, termsOfF32, termsOfF64, [&](int k) { return terms[k]; });
}

Pair mend(Pair usual, Pair operands, function_ref<Value(Pair)> isRare,
          function_ref<Pair(Pair)> rare) {
  ImplicitLocOpBuilder &b = *usual.head.b;
  auto toPair = [&](ValueRange values) {
    return Pair{{&b, values[0]}, {&b, values[1]}};
  };
  auto yield = [&](Pair pair) {
    scf::YieldOp::create(b, ValueRange{pair.head.value, pair.tail.value});
  };
  auto choose = [&](Value condition, function_ref<Pair()> make, Pair other) {
    return toPair(scf::IfOp::create(
                      b, condition,
                      [&](OpBuilder &, Location) { yield(make()); },
                      [&](OpBuilder &, Location) { yield(other); })
                      .getResults());
  };
  auto type = dyn_cast<VectorType>(usual.head.value.getType());
  if (!type)
    return choose(isRare(operands), [&] { return rare(operands); }, usual);

  auto mendLane = [&](OpBuilder &, Location, Value lane, ValueRange all) {
    auto get = [&](Real x) {
      return Real{&b, vector::ExtractOp::create(b, x.value, lane)};
    };
    auto set = [&](Real x, Value vector) {
      return Real{&b, vector::InsertOp::create(b, x.value, vector, lane)};
    };
    Pair own = mend({get(usual.head), get(usual.tail)},
                    {get(operands.head), get(operands.tail)}, isRare, rare);
    yield({set(own.head, all[0]), set(own.tail, all[1])});
  };
  auto mendLanes = [&] {
    auto index = [&](int64_t n) { return integer(b, b.getIndexType(), n); };
    Value first = index(0), end = index(type.getNumElements()), step = index(1);
    return toPair(scf::ForOp::create(
                      b, first, end, step,
                      ValueRange{usual.head.value, usual.tail.value}, mendLane)
                      .getResults());
  };
  return choose(vector::ReductionOp::create(b, vector::CombiningKind::OR,
                                            isRare(operands)),
                mendLanes, usual);
}

} // namespace kiln::elementary
