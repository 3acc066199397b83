// Finds the definition in Functions.h of an op.

#include "Functions.h"
#include "kiln/Backends/LLVM/Lowering.h"

#include "llvm/ADT/StringSwitch.h"

namespace kiln {

using elementary::Real;
/// A function of one operand gets it twice.
using RealFunction = Real (*)(Real, Real);

template <Real (*Unary)(Real)>
static Real ofFirst(Real x, Real) {
  return Unary(x);
}

static RealFunction findFunction(Operation *op) {
  return llvm::StringSwitch<RealFunction>(op->getName().getStringRef())
      .Case("arith.remf", elementary::fmod)
      .Case("math.acos", ofFirst<elementary::acos>)
      .Case("math.acosh", ofFirst<elementary::acosh>)
      .Case("math.asin", ofFirst<elementary::asin>)
      .Case("math.asinh", ofFirst<elementary::asinh>)
      .Case(
          "math.atan",
          +[](Real x, Real) { return elementary::atan2(x, x.of(1)); })
      .Case("math.atan2", elementary::atan2)
      .Case("math.atanh", ofFirst<elementary::atanh>)
      .Case("math.cbrt", ofFirst<elementary::cbrt>)
      .Case("math.cos", ofFirst<elementary::cos>)
      .Case("math.cosh", ofFirst<elementary::cosh>)
      .Case("math.erf", ofFirst<elementary::erf>)
      .Case("math.erfc", ofFirst<elementary::erfc>)
      .Case("math.exp", ofFirst<elementary::exp>)
      .Case(
          "math.exp2",
          +[](Real x, Real) { return elementary::pow(x.of(2), x); })
      .Case("math.expm1", ofFirst<elementary::expm1>)
      .Case("math.fpowi", elementary::pow)
      .Case("math.log", ofFirst<elementary::log>)
      .Case("math.log10", ofFirst<elementary::log10>)
      .Case("math.log1p", ofFirst<elementary::log1p>)
      .Case("math.log2", ofFirst<elementary::log2>)
      .Case("math.powf", elementary::pow)
      .Case("math.sin", ofFirst<elementary::sin>)
      .Case("math.sinh", ofFirst<elementary::sinh>)
      .Case("math.tan", ofFirst<elementary::tan>)
      .Case("math.tanh", ofFirst<elementary::tanh>)
      .Default(nullptr);
}

bool isElementaryFunction(Operation *op) { return findFunction(op) != nullptr; }

Value expandFunction(ImplicitLocOpBuilder &b, Operation *op,
                     ValueRange operands) {
  Real x{&b, operands.front()}, y{&b, operands.back()};
  Type type = getElementTypeOrSelf(x.value);
  // An f32 would lose the parity of a large integer exponent.
  if (getElementTypeOrSelf(y.value).isInteger()) {
    x = convert(x, b.getF64Type());
    y.value = arith::SIToFPOp::create(b, x.value.getType(), y.value);
  }
  return convert(findFunction(op)(x, y), type).value;
}

} // namespace kiln
