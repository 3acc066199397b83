// The size of a tensor dimension, as an expression over symbols.
//
// A Dim is a polynomial with integer coefficients, kept in a normal form so
// that `batch * seq * 384 / (seq * batch * 32)` compares equal to 12. Its
// variables, the atoms, are symbols (an index value, or a dimension of a tensor
// value) and the quotients, minima and maxima that do not simplify.

#pragma once

#include "mlir/IR/Builders.h"
#include "mlir/IR/OpDefinition.h"

#include <memory>
#include <optional>

namespace kiln {
using namespace mlir;

/// An index value, or dimension `axis` of a tensor value.
struct DimSymbol {
  Value value;
  int64_t axis = 0;
  bool operator==(const DimSymbol &) const = default;
};

class Dim {
public:
  Dim(int64_t constant = 0);
  explicit Dim(DimSymbol symbol);

  std::optional<int64_t> getConstant() const;
  bool isConstant() const { return getConstant().has_value(); }
  /// The size as a tensor type spells it: the constant, or `kDynamic`.
  int64_t getStaticSize() const;
  bool isSymbol() const;

  /// True when the two are provably equal; false also when it is unknown.
  bool operator==(const Dim &other) const;
  /// True when this is provably no greater than `other`.
  bool isAtMost(const Dim &other) const;

  friend Dim operator+(const Dim &lhs, const Dim &rhs);
  friend Dim operator*(const Dim &lhs, const Dim &rhs);
  friend Dim operator-(const Dim &dim) { return dim * -1; }
  friend Dim operator-(const Dim &lhs, const Dim &rhs) { return lhs + -rhs; }
  static Dim floorDiv(const Dim &lhs, const Dim &rhs);
  /// Rounds up; `rhs` must be positive.
  static Dim ceilDiv(const Dim &lhs, const Dim &rhs);
  static Dim min(const Dim &lhs, const Dim &rhs);
  static Dim max(const Dim &lhs, const Dim &rhs);
  static Dim product(ArrayRef<Dim> factors);

  /// The two operands, if this is a minimum that did not simplify.
  std::optional<std::pair<Dim, Dim>> getMinOperands() const;

  /// Replaces every symbol.
  Dim substitute(function_ref<Dim(DimSymbol)> replace) const;

  /// Builds the index arithmetic for this size. Its symbols must dominate the
  /// insertion point.
  OpFoldResult materialize(OpBuilder &builder, Location loc) const;
  Value materializeValue(OpBuilder &builder, Location loc) const;

  /// Spells symbols by their `kiln.dims` name, or as `?`.
  std::string str() const;

private:
  struct Atom;
  enum class AtomKind : uint8_t { Symbol, FloorDiv, Min, Max };
  using Factors = SmallVector<std::shared_ptr<const Atom>, 2>;
  struct Term {
    int64_t coefficient;
    Factors factors;
  };

  Dim(AtomKind kind, const Dim &lhs, const Dim &rhs);
  explicit Dim(Term term);
  void add(const Term &term);
  const Atom *getAtom() const;
  bool isNonNegative() const;
  static std::optional<Term> divide(const Term &lhs, const Term &rhs);

  /// No coefficient is zero, and no two terms have the same factors.
  SmallVector<Term, 1> terms;
};

using Shape = SmallVector<Dim, 4>;

SmallVector<int64_t> getStaticShape(ArrayRef<Dim> shape);
SmallVector<OpFoldResult> materialize(OpBuilder &builder, Location loc,
                                      ArrayRef<Dim> shape);
/// Spells a shape as `[batch, 3, 224]`.
std::string toString(ArrayRef<Dim> shape);

} // namespace kiln
