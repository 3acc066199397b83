// Imports the operators that draw random numbers.

#include "kiln/Composite/Random.h"
#include "Operators.h"
#include "kiln/Composite/ControlFlow.h"

#include "llvm/ADT/bit.h"

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

/// The attribute is a float, whose bits serve as the seed.
static Tensor importKey(Node &node, GraphBuilder &b) {
  if (!node.has("seed"))
    return newKey(b);
  return newKey(b, llvm::bit_cast<int64_t>(node.getFloat("seed")));
}

static Tensor drawNormal(Node &node, Tensor key, ArrayRef<Dim> shape,
                         Type type) {
  bool isHalf = isa<Float16Type, BFloat16Type>(type);
  Tensor z = randomNormal(key, shape,
                          isHalf ? key.getBuilder().ops.getF32Type() : type);
  return (z * node.getFloat("scale", 1) + node.getFloat("mean", 0)).cast(type);
}

static Tensor drawUniform(Node &node, Tensor key, ArrayRef<Dim> shape,
                          Type type) {
  double low = node.getFloat("low", 0);
  return randomUniform(key, shape, type, low, node.getFloat("high", 1));
}

using Draw = Tensor (*)(Node &, Tensor, ArrayRef<Dim>, Type);

template <Draw Function>
static void importRandom(Node &node, GraphBuilder &b) {
  b.require(node.has("shape"), "attribute 'shape' is missing");
  auto shape = llvm::to_vector_of<Dim>(node.getInts("shape"));
  Type type = node.getElementType("dtype", b.ops.getF32Type());
  node.setOutput(Function(node, importKey(node, b), shape, type));
}

template <Draw Function>
static void importRandomLike(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Type type = node.getElementType("dtype", x.getElementType());
  node.setOutput(Function(node, importKey(node, b), x.getShape(), type));
}

static void importBernoulli(Node &node, GraphBuilder &b) {
  Tensor p = node.getFloatInput(0);
  Type type = node.getElementType("dtype", p.getElementType());
  node.setOutput(bernoulli(importKey(node, b), p).cast(type));
}

static void importMultinomial(Node &node, GraphBuilder &b) {
  Tensor logits = node.getFloatInput(0).widen();
  Type type = node.getElementType("dtype", b.ops.getI32Type());
  int64_t count = node.getInt("sample_size", 1);
  b.require(logits.getRank() == 2, "the input must be a matrix");
  b.require(type.isInteger(32) || type.isInteger(64),
            "'dtype' must be int32 or int64");
  Tensor weights = (logits - logits.reduce(ReduceKind::Max, 1)).apply<ExpOp>();
  node.setOutput(
      multinomial(importKey(node, b), weights, count, /*replaces=*/true)
          .cast(type));
}

static void importDropout(Node &node, GraphBuilder &b) {
  // Before opset 12 these are attributes, and there is no training mode.
  node.ignore({"ratio", "seed"});
  Tensor x = node.getInput(0), training = node.getOptional(2);
  Tensor given = node.getOptional(1);
  Tensor ratio =
      given ? given.widen().reshape({}) : b.getScalar(b.ops.getF32Type(), 0.5);
  auto branch = [&](bool drops) -> SmallVector<Tensor> {
    if (!drops)
      return {x, b.getScalar(b.ops.getI1Type(), 1).broadcast(x.getShape())};
    b.checkIfReached(
        b.readSize(isLess(0, ratio) & isLess(ratio, 1), "the ratio"), Equal, 1,
        "the ratio must be at least 0 and less than 1");
    Tensor key = node.has("seed") ? newKey(b, node.getInt("seed")) : newKey(b);
    Tensor kept = bernoulli(key, (1 - ratio).broadcast(x.getShape()));
    Tensor wide = x.widen();
    Type type = wide.getElementType();
    Tensor factor = kept.cast(type) * (1 / (1 - ratio)).cast(type);
    return {(wide * factor).cast(x.getElementType()), kept};
  };
  Dim drops = training ? b.readSize(training.reshape({}), "training_mode") : 0;
  if (drops != 0)
    drops = drops * b.readSize(compare(CompareKind::Ne, ratio, 0), "the ratio");
  SmallVector<Tensor> results = buildIf(b, drops, branch);
  if (b.failed())
    return;
  node.setOutput(results[0]);
  node.setOutput(node.getOpset() < 10 ? results[1].cast(x.getElementType())
                                      : results[1],
                 1);
}

Family getRandomOperators() {
  static constexpr Operator operators[] = {
      {"Bernoulli", 15, importBernoulli},
      {"Dropout", 7, importDropout},
      {"Multinomial", 7, importMultinomial},
      {"RandomNormal", 1, importRandom<drawNormal>},
      {"RandomNormalLike", 1, importRandomLike<drawNormal>},
      {"RandomUniform", 1, importRandom<drawUniform>},
      {"RandomUniformLike", 1, importRandomLike<drawUniform>},
  };
  return {"Random numbers", operators};
}

} // namespace kiln::onnx
