// Imports matrix products and determinants. Einsum becomes a product for each
// pair of operands.

#include "Operators.h"
#include "kiln/Composite/ControlFlow.h"

#include "llvm/ADT/StringExtras.h"

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

static void importMatMul(Node &node, GraphBuilder &) {
  node.setOutput(matmul(node.getInput(0), node.getInput(1)));
}

Tensor multiplyMatrices(Node &node) {
  Tensor lhs = node.getInput(0), rhs = node.getInput(1);
  GraphBuilder &b = lhs.getBuilder();
  int64_t rank = lhs.getRank();
  b.require(rhs.getRank() == 2, "B must be a matrix");
  if (node.getFlag("transA") && rank > 1)
    lhs = lhs.moveAxis(rank - 1, rank - 2);
  Type type = lhs.getElementType();
  double alpha = node.getFloat("alpha", 1), beta = node.getFloat("beta", 1);
  Tensor result =
      matmul(lhs, node.getFlag("transB") ? rhs.transpose({1, 0}) : rhs);
  // Scaled terms are real numbers of f32 or better, and are rounded once.
  bool isScaled = alpha != 1 || beta != 1;
  auto scale = [&](Tensor x, double factor) {
    if (isScaled)
      x = x.isFloat() ? x.widen() : x.cast(b.ops.getF64Type());
    return factor == 1 ? x : x * factor;
  };
  result = scale(result, alpha);
  if (Tensor bias = node.getOptional(2); bias && beta != 0)
    result = result + scale(bias, beta);
  return result.cast(type);
}

static void importGemm(Node &node, GraphBuilder &) {
  node.setOutput(multiplyMatrices(node));
}

//===----------------------------------------------------------------------===//
// Einsum
//===----------------------------------------------------------------------===//

namespace {
/// A tensor with a label on each dimension. The dimensions under an ellipsis
/// have the labels 1, 2, ... counted from its end, which are not letters.
struct Term {
  Tensor tensor;
  std::string labels;

  bool has(char label) const { return StringRef(labels).contains(label); }
  Dim getSize(char label) const { return tensor.getDim(labels.find(label)); }

  /// The labels for which `keep` holds, in order.
  std::string select(function_ref<bool(char)> keep) const {
    std::string kept;
    llvm::copy_if(labels, std::back_inserter(kept), keep);
    return kept;
  }

  /// The tensor with its dimensions in `order`, which has the same labels.
  Tensor arrange(StringRef order) const {
    return tensor.transpose(llvm::map_to_vector(
        order, [&](char label) -> int64_t { return labels.find(label); }));
  }
};
} // namespace

/// Spells out the ellipsis in `text` as `hidden` labels.
static std::string expand(GraphBuilder &b, StringRef text, int64_t hidden) {
  auto [before, after] = text.split("...");
  b.require(llvm::all_of((before + after).str(), llvm::isAlpha),
            "the equation is malformed");
  std::string labels = before.str();
  for (int64_t i = hidden; i > 0 && text.contains("..."); --i)
    labels += static_cast<char>(i);
  return labels + after.str();
}

/// Keeps the elements whose positions agree wherever a label is repeated.
static Term takeDiagonals(Term term) {
  for (size_t axis = 0; axis < term.labels.size();) {
    char label = term.labels[axis];
    size_t first = term.labels.find(label);
    if (first == axis) {
      ++axis;
      continue;
    }
    Dim size = term.getSize(label);
    term.tensor.getBuilder().check(size, ShapeConstraint::Equal,
                                   term.tensor.getDim(axis),
                                   "a repeated label has sizes {0} and {1}");
    term.tensor =
        term.tensor.moveAxis(axis, first + 1)
            .merge(first, 2)
            .gather(term.tensor.getBuilder().getIota(size) * (size + 1), first);
    term.labels.erase(axis, 1);
  }
  return term;
}

/// Sums over the labels that are not `needed`.
static Term sumOthers(const Term &term, StringRef needed) {
  Ints axes;
  for (auto [axis, label] : llvm::enumerate(term.labels))
    if (!needed.contains(label))
      axes.push_back(axis);
  return {term.tensor.reduce(ReduceKind::Sum, axes).squeeze(axes),
          term.select([&](char label) { return needed.contains(label); })};
}

/// Multiplies two terms, and sums over the labels that are not `needed` later.
static Term contract(Term lhs, Term rhs, const std::string &needed) {
  GraphBuilder &b = lhs.tensor.getBuilder();
  lhs = sumOthers(lhs, needed + rhs.labels);
  rhs = sumOthers(rhs, needed + lhs.labels);
  auto isNeeded = [&](char label) { return StringRef(needed).contains(label); };
  std::string batch =
      lhs.select([&](char l) { return rhs.has(l) && isNeeded(l); });
  std::string inner = lhs.select([&](char l) { return !isNeeded(l); });
  std::string rows = lhs.select([&](char l) { return !rhs.has(l); });
  std::string columns = rhs.select([&](char l) { return !lhs.has(l); });

  // A summed label may broadcast too.
  Shape left = lhs.tensor.getShape(), right = rhs.tensor.getShape();
  if (b.failed())
    return lhs;
  for (char label : inner)
    left[lhs.labels.find(label)] = right[rhs.labels.find(label)] =
        b.broadcastShapes(lhs.getSize(label), rhs.getSize(label)).front();
  lhs.tensor = lhs.tensor.broadcast(left);
  rhs.tensor = rhs.tensor.broadcast(right);

  int64_t first = std::ssize(batch);
  Tensor product = matmul(lhs.arrange(batch + rows + inner)
                              .merge(first, rows.size())
                              .merge(first + 1, inner.size()),
                          rhs.arrange(batch + inner + columns)
                              .merge(first, inner.size())
                              .merge(first + 1, columns.size()));
  Shape sizes;
  for (char label : rows + columns)
    sizes.push_back((lhs.has(label) ? lhs : rhs).getSize(label));
  return {product.reshape(first, 2, sizes), batch + rows + columns};
}

/// Without an arrow, the result has the letters that appear once, sorted.
static std::string getImplicitResult(StringRef operands) {
  std::string letters;
  for (char label : operands)
    if (llvm::isAlpha(label) && operands.count(label) == 1)
      letters += label;
  llvm::sort(letters);
  return "..." + letters;
}

static void importEinsum(Node &node, GraphBuilder &b) {
  std::string equation = node.getString("equation").str();
  llvm::erase(equation, ' ');
  auto [operands, explicitResult] = StringRef(equation).split("->");
  auto texts = llvm::to_vector(llvm::split(operands, ','));
  SmallVector<Tensor> inputs = node.getInputs();
  if (!b.require(texts.size() == inputs.size(),
                 "the equation needs one term for each input"))
    return;

  SmallVector<Term> terms;
  std::string later;
  int64_t mostHidden = 0;
  for (auto [text, input] : llvm::zip_equal(texts, inputs)) {
    int64_t hidden = input.getRank() - llvm::count_if(text, llvm::isAlpha);
    mostHidden = std::max(mostHidden, hidden);
    std::string labels = expand(b, text, hidden);
    if (!b.require(std::ssize(labels) == input.getRank(),
                   "term \"" + text + "\" does not fit its input's rank"))
      return;
    terms.push_back(takeDiagonals({input, labels}));
    later += terms.back().labels;
  }
  std::string result =
      expand(b,
             operands.size() < equation.size() ? explicitResult.str()
                                               : getImplicitResult(operands),
             mostHidden);
  for (char label : result)
    if (!b.require(StringRef(later).contains(label) &&
                       llvm::count(result, label) == 1,
                   "the result has an unknown or repeated label"))
      return;

  // A matmul would round the 16-bit sums or products that it is given.
  Type type = inputs.front().getElementType();
  if (terms.size() > 2 || llvm::any_of(later, [&](char label) {
        return llvm::count(later + result, label) == 1;
      }))
    for (Term &term : terms)
      term.tensor = term.tensor.widen();

  Term total = terms.front();
  later.erase(0, total.labels.size());
  for (const Term &term : llvm::drop_begin(terms)) {
    later.erase(0, term.labels.size());
    total = contract(total, term, later + result);
  }
  node.setOutput(sumOthers(total, result).arrange(result).cast(type));
}

/// The results of `step` for 0 to `count`, joined along their first axis. Where
/// each has ops of its own, it can have constants of its own too.
static Tensor concatEach(const Dim &count, Tensor empty,
                         function_ref<Tensor(const Dim &)> step) {
  constexpr int64_t kMaxUnrolled = 1024;
  GraphBuilder &b = empty.getBuilder();
  if (int64_t known = count.getConstant().value_or(0);
      known > 0 && known <= kMaxUnrolled)
    return concat(llvm::map_to_vector(llvm::seq(known), step), 0);
  auto body = [&](const Dim &number, ArrayRef<Tensor> done) -> Iteration {
    return {{concat({done[0], step(number)}, 0)}};
  };
  SmallVector<Tensor> states = buildLoop(b, count, empty, body);
  return states.empty() ? Tensor(b) : states[0];
}

/// Sorts the choices by group, so that each group's rows are one product.
static void importGroupedMatMul(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0), weights = node.getFloatInput(1),
         choices = node.getInput(2), bias = node.getOptional(3);
  if (!b.require(x.getRank() == 2 && weights.getRank() == 3 &&
                     choices.getRank() == 2,
                 "the inputs must have the ranks 2, 3 and 2"))
    return;
  if (node.getFlag("transB"))
    weights = weights.moveAxis(2, 1);
  b.check(x.getDim(0), Equal, choices.getDim(0),
          "the input has {0} rows, but group_indices has {1}");
  Dim count = weights.getDim(0), width = weights.getDim(2);
  Tensor groups = choices.flatten().cast(b.ops.getI64Type());
  Dim total = groups.getDim(0);
  auto argsort = [&](Tensor keys) {
    SizeList first = b.split(total);
    return keys.apply<ArgsortOp>(0, first.values, first.constants, false);
  };
  Tensor order = argsort(groups);
  Tensor rows = x.gather(order / Dim::max(choices.getDim(1), 1), 0);
  Tensor starts = isLess(groups, b.getIota(count + 1).unsqueeze(1))
                      .cast(groups.getElementType())
                      .reduce(ReduceKind::Sum, 1);
  auto getStart = [&](const Dim &group) {
    return b.readSize(starts.at(0, group), "the start of a group");
  };
  b.check(getStart(count) - getStart(0), Equal, total,
          "only {0} of the {1} group indices are in range");

  Tensor none = b.getScalar(x.getElementType(), 0).broadcast({0, width});
  Tensor sorted = concatEach(count, none, [&](const Dim &group) {
    // A look-up, unlike a slice, keeps quantised blocks narrow.
    Tensor weight = weights && weights.getValue().getDefiningOp()
                        ? weights.gather(b.getSizes(group).reshape({}), 0)
                        : weights.at(0, group);
    Dim start = getStart(group);
    return matmul(rows.slice(0, start, getStart(group + 1) - start), weight);
  });
  Tensor result = sorted.reshape({total, width}).gather(argsort(order), 0);
  if (bias)
    result = result + bias.reshape({count, width}).gather(groups, 0);
  node.setOutput(result.reshape(0, 1, choices.getShape()));
}

/// Gaussian elimination with row pivoting, in f64.
static void importDet(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0);
  if (!b.require(x.getRank() >= 2, "the input must hold matrices"))
    return;
  Dim size = x.getDim(-1);
  b.check(x.getDim(-2), Equal, size, "a matrix of {0} by {1} is not square");
  Shape batch(ArrayRef(x.getShape()).drop_back(2));
  Dim count = Dim::product(batch);
  Type f64 = b.ops.getF64Type();

  auto eliminate = [&](const Dim &k, ArrayRef<Tensor> states) -> Iteration {
    Tensor rows = b.getIota(size), matrices = states[0];
    Tensor candidates =
        where(isLess(rows, k), -1, matrices.at(2, k).apply<AbsOp>());
    Tensor best = candidates.apply<ArgsortOp>(1, ValueRange(),
                                              ArrayRef<int64_t>(1), true);
    Tensor sources =
        where(isEqual(rows, k), best, where(isEqual(rows, best), k, rows));
    matrices = matrices.merge(0, 2).gather(
        sources + (b.getIota(count) * size).unsqueeze(1), 0);
    Tensor row = matrices.slice(1, k, 1), pivot = row.at(2, k);
    Tensor factors = where(isLess(k, rows) & compare(CompareKind::Ne, pivot, 0),
                           matrices.at(2, k) / pivot, 0);
    return {{matrices - factors.unsqueeze(2) * row,
             states[1] * where(isEqual(best, k), pivot, -pivot)}};
  };
  SmallVector<Tensor> states =
      buildLoop(b, size,
                {x.reshape({count, size, size}).cast(f64),
                 b.getScalar(f64, 1).broadcast({count, 1})},
                eliminate);
  if (!states.empty())
    node.setOutput(states[1].reshape(batch).cast(x.getElementType()));
}

Family getMatrixOperators() {
  static constexpr Operator operators[] = {
      {"Det", 11, importDet},      {"Einsum", 12, importEinsum},
      {"Gemm", 7, importGemm},     {"GroupedMatMul", 29, importGroupedMatMul},
      {"MatMul", 7, importMatMul},
  };
  return {"Matrix products", operators};
}

} // namespace kiln::onnx
