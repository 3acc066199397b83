// Arithmetic on symbolic sizes, and the rules that keep them in normal form.

#include "kiln/Dialect/Dim.h"
#include "kiln/Dialect/EntryPoint.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/StringExtras.h"

namespace kiln {

struct Dim::Atom {
  AtomKind kind;
  DimSymbol symbol;
  Dim lhs, rhs;

  static bool equal(const std::shared_ptr<const Atom> &a,
                    const std::shared_ptr<const Atom> &b) {
    if (a == b)
      return true;
    if (a->kind != b->kind)
      return false;
    if (a->kind == AtomKind::Symbol)
      return a->symbol == b->symbol;
    return (a->lhs == b->lhs && a->rhs == b->rhs) ||
           (a->kind != AtomKind::FloorDiv && a->lhs == b->rhs &&
            a->rhs == b->lhs);
  }

  static bool equalProducts(const Factors &a, const Factors &b) {
    return std::is_permutation(a.begin(), a.end(), b.begin(), b.end(), equal);
  }

  bool isNonNegative() const {
    if (kind == AtomKind::Symbol)
      return isa<ShapedType>(symbol.value.getType());
    if (kind == AtomKind::Max)
      return lhs.isNonNegative() || rhs.isNonNegative();
    return lhs.isNonNegative() && rhs.isNonNegative();
  }

  Value materialize(OpBuilder &builder, Location loc) const {
    if (kind == AtomKind::Symbol) {
      if (symbol.value.getType().isIndex())
        return symbol.value;
      return tensor::DimOp::create(builder, loc, symbol.value, symbol.axis);
    }
    Value a = lhs.materializeValue(builder, loc);
    Value b = rhs.materializeValue(builder, loc);
    if (kind == AtomKind::FloorDiv)
      return arith::FloorDivSIOp::create(builder, loc, a, b);
    if (kind == AtomKind::Min)
      return arith::MinSIOp::create(builder, loc, a, b);
    return arith::MaxSIOp::create(builder, loc, a, b);
  }

  std::string str() const {
    if (kind == AtomKind::Symbol) {
      StringRef name = getDimName(symbol.value, symbol.axis);
      return name.empty() ? "?" : name.str();
    }
    const char *name = kind == AtomKind::FloorDiv ? "floordiv("
                       : kind == AtomKind::Min    ? "min("
                                                  : "max(";
    return name + lhs.str() + ", " + rhs.str() + ")";
  }
};

// A model can spell any integer, so coefficients wrap as its tensors would.
static int64_t wrappingAdd(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + b);
}

static int64_t wrappingMul(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * b);
}

Dim::Dim(int64_t constant) { add({constant, {}}); }

Dim::Dim(Term term) { terms.push_back(std::move(term)); }

Dim::Dim(DimSymbol symbol)
    : Dim(Term{1, {std::make_shared<Atom>(AtomKind::Symbol, symbol)}}) {}

Dim::Dim(AtomKind kind, const Dim &lhs, const Dim &rhs)
    : Dim(Term{1, {std::make_shared<Atom>(kind, DimSymbol{}, lhs, rhs)}}) {}

void Dim::add(const Term &term) {
  auto *like = llvm::find_if(terms, [&](const Term &other) {
    return Atom::equalProducts(other.factors, term.factors);
  });
  if (like == terms.end()) {
    if (term.coefficient != 0)
      terms.push_back(term);
    return;
  }
  like->coefficient = wrappingAdd(like->coefficient, term.coefficient);
  if (like->coefficient == 0)
    terms.erase(like);
}

const Dim::Atom *Dim::getAtom() const {
  if (terms.size() != 1 || terms[0].coefficient != 1 ||
      terms[0].factors.size() != 1)
    return nullptr;
  return terms[0].factors[0].get();
}

std::optional<int64_t> Dim::getConstant() const {
  if (terms.empty())
    return 0;
  if (terms.size() == 1 && terms[0].factors.empty())
    return terms[0].coefficient;
  return std::nullopt;
}

int64_t Dim::getStaticSize() const {
  return getConstant().value_or(ShapedType::kDynamic);
}

bool Dim::isSymbol() const {
  const Atom *atom = getAtom();
  return atom && atom->kind == AtomKind::Symbol;
}

std::optional<std::pair<Dim, Dim>> Dim::getMinOperands() const {
  const Atom *atom = getAtom();
  if (!atom || atom->kind != AtomKind::Min)
    return std::nullopt;
  return std::pair(atom->lhs, atom->rhs);
}

bool Dim::operator==(const Dim &other) const {
  return std::is_permutation(terms.begin(), terms.end(), other.terms.begin(),
                             other.terms.end(),
                             [](const Term &a, const Term &b) {
                               return a.coefficient == b.coefficient &&
                                      Atom::equalProducts(a.factors, b.factors);
                             });
}

bool Dim::isNonNegative() const {
  return llvm::all_of(terms, [](const Term &term) {
    return term.coefficient > 0 &&
           llvm::all_of(term.factors,
                        [](const auto &atom) { return atom->isNonNegative(); });
  });
}

bool Dim::isAtMost(const Dim &other) const {
  if (auto a = getConstant(), b = other.getConstant(); a && b)
    return *a <= *b;
  // Negating the most negative constant would wrap.
  if (auto a = getConstant(); a && *a <= 0 && other.isNonNegative())
    return true;
  if ((other - *this).isNonNegative())
    return true;
  if (const Atom *atom = getAtom()) {
    if (atom->kind == AtomKind::Min)
      if (atom->lhs.isAtMost(other) || atom->rhs.isAtMost(other))
        return true;
    if (atom->kind == AtomKind::Max)
      return atom->lhs.isAtMost(other) && atom->rhs.isAtMost(other);
  }
  if (const Atom *atom = other.getAtom()) {
    if (atom->kind == AtomKind::Min)
      return isAtMost(atom->lhs) && isAtMost(atom->rhs);
    if (atom->kind == AtomKind::Max)
      return isAtMost(atom->lhs) || isAtMost(atom->rhs);
  }
  return false;
}

Dim operator+(const Dim &lhs, const Dim &rhs) {
  Dim sum = lhs;
  for (const Dim::Term &term : rhs.terms)
    sum.add(term);
  return sum;
}

Dim operator*(const Dim &lhs, const Dim &rhs) {
  Dim product;
  for (const Dim::Term &a : lhs.terms) {
    for (const Dim::Term &b : rhs.terms) {
      Dim::Term term{wrappingMul(a.coefficient, b.coefficient), a.factors};
      term.factors.append(b.factors);
      product.add(term);
    }
  }
  return product;
}

/// The quotient of two terms, if it leaves no remainder.
std::optional<Dim::Term> Dim::divide(const Term &lhs, const Term &rhs) {
  if (llvm::divideSignedWouldOverflow(lhs.coefficient, rhs.coefficient) ||
      lhs.coefficient % rhs.coefficient != 0)
    return std::nullopt;
  Term quotient{lhs.coefficient / rhs.coefficient, lhs.factors};
  for (const auto &factor : rhs.factors) {
    auto *match = llvm::find_if(quotient.factors, [&](const auto &other) {
      return Atom::equal(factor, other);
    });
    if (match == quotient.factors.end())
      return std::nullopt;
    quotient.factors.erase(match);
  }
  return quotient;
}

Dim Dim::floorDiv(const Dim &lhs, const Dim &rhs) {
  // A division by zero is left for the host program to report.
  if (rhs.terms.empty())
    return {AtomKind::FloorDiv, lhs, rhs};
  if (auto a = lhs.getConstant(), b = rhs.getConstant(); a && b)
    return *b == -1 ? -lhs : Dim(llvm::divideFloorSigned(*a, *b));

  // (q * rhs + r) / rhs = q + r / rhs, whichever q long division finds.
  Dim quotient;
  for (const Term &term : lhs.terms)
    if (std::optional<Term> part = divide(term, rhs.terms.front()))
      quotient.add(*part);
  Dim remainder = lhs - quotient * rhs;
  if (remainder == 0)
    return quotient;
  if (!rhs.isConstant())
    return {AtomKind::FloorDiv, lhs, rhs};
  if (remainder.isConstant())
    return quotient + floorDiv(remainder, rhs);
  return quotient + Dim(AtomKind::FloorDiv, remainder, rhs);
}

Dim Dim::ceilDiv(const Dim &lhs, const Dim &rhs) {
  return floorDiv(lhs + rhs - 1, rhs);
}

Dim Dim::min(const Dim &lhs, const Dim &rhs) {
  if (lhs.isAtMost(rhs))
    return lhs;
  return rhs.isAtMost(lhs) ? rhs : Dim(AtomKind::Min, lhs, rhs);
}

Dim Dim::max(const Dim &lhs, const Dim &rhs) {
  if (lhs.isAtMost(rhs))
    return rhs;
  return rhs.isAtMost(lhs) ? lhs : Dim(AtomKind::Max, lhs, rhs);
}

Dim Dim::product(ArrayRef<Dim> factors) {
  return llvm::accumulate(factors, Dim(1), std::multiplies<>());
}

Dim Dim::substitute(function_ref<Dim(DimSymbol)> replace) const {
  auto substituteAtom = [&](const Atom &atom) {
    if (atom.kind == AtomKind::Symbol)
      return replace(atom.symbol);
    Dim a = atom.lhs.substitute(replace), b = atom.rhs.substitute(replace);
    if (atom.kind == AtomKind::FloorDiv)
      return floorDiv(a, b);
    return atom.kind == AtomKind::Min ? min(a, b) : max(a, b);
  };
  Dim sum;
  for (const Term &term : terms) {
    Dim product = term.coefficient;
    for (const auto &atom : term.factors)
      product = product * substituteAtom(*atom);
    sum = sum + product;
  }
  return sum;
}

OpFoldResult Dim::materialize(OpBuilder &builder, Location loc) const {
  if (std::optional<int64_t> constant = getConstant())
    return builder.getIndexAttr(*constant);
  Value sum;
  for (const Term &term : terms) {
    Value product;
    auto multiply = [&](Value factor) {
      product = product ? arith::MulIOp::create(builder, loc, product, factor)
                        : factor;
    };
    for (const auto &atom : term.factors)
      multiply(atom->materialize(builder, loc));
    if (!product || term.coefficient != 1)
      multiply(arith::ConstantIndexOp::create(builder, loc, term.coefficient));
    sum = sum ? arith::AddIOp::create(builder, loc, sum, product) : product;
  }
  return sum;
}

Value Dim::materializeValue(OpBuilder &builder, Location loc) const {
  return getValueOrCreateConstantIndexOp(builder, loc,
                                         materialize(builder, loc));
}

std::string Dim::str() const {
  if (terms.empty())
    return "0";
  SmallVector<std::string> summands;
  for (const Term &term : terms) {
    SmallVector<std::string> factors;
    if (term.coefficient != 1 || term.factors.empty())
      factors.push_back(std::to_string(term.coefficient));
    for (const auto &atom : term.factors)
      factors.push_back(atom->str());
    summands.push_back(llvm::join(factors, " * "));
  }
  return llvm::join(summands, " + ");
}

SmallVector<int64_t> getStaticShape(ArrayRef<Dim> shape) {
  return llvm::map_to_vector(shape, std::mem_fn(&Dim::getStaticSize));
}

SmallVector<OpFoldResult> materialize(OpBuilder &builder, Location loc,
                                      ArrayRef<Dim> shape) {
  return llvm::map_to_vector(
      shape, [&](const Dim &dim) { return dim.materialize(builder, loc); });
}

std::string toString(ArrayRef<Dim> shape) {
  return "[" +
         llvm::join(llvm::map_to_vector(shape, std::mem_fn(&Dim::str)), ", ") +
         "]";
}

} // namespace kiln
