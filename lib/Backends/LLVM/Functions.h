// The elementary functions of f32 and f64, on scalars and vectors, for any
// target that has a fused multiply-add. docs/numerics.md states their errors.

#pragma once

#include "Real.h"

namespace kiln::elementary {

Real exp(Real x);
Real expm1(Real x);
Real log(Real x);
Real log2(Real x);
Real log10(Real x);
Real log1p(Real x);
Real pow(Real x, Real y);
Real cbrt(Real x);
Real fmod(Real x, Real y);

Real sin(Real x);
Real cos(Real x);
Real tan(Real x);
Real asin(Real x);
Real acos(Real x);
Real atan2(Real y, Real x);

Real sinh(Real x);
Real cosh(Real x);
Real tanh(Real x);
Real asinh(Real x);
Real acosh(Real x);
Real atanh(Real x);

Real erf(Real x);
Real erfc(Real x);

} // namespace kiln::elementary
