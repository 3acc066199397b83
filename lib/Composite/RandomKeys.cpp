// Gives each draw its key. The numbers that tell it from every other draw are
// hashed in, one after the other:
//
//   seed -> run -> node -> iteration of each enclosing loop
//
// So a key depends on no earlier draw, and a model keeps nothing between runs.

#include "kiln/Composite/Ops.h"
#include "kiln/Composite/Passes.h"
#include "kiln/Composite/Random.h"
#include "kiln/Dialect/EntryPoint.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln::composite {
#define GEN_PASS_DEF_DERIVEKEYSPASS
#include "kiln/Composite/Passes.h.inc"

static Type getKeyType(Builder builder, ArrayRef<int64_t> shape = {}) {
  return RankedTensorType::get(shape,
                               builder.getIntegerType(64, /*isSigned=*/false));
}

Tensor newKey(GraphBuilder &b, std::optional<int64_t> seed) {
  b.ops.getContext()->loadDialect<CompositeDialect, linalg::LinalgDialect>();
  return {b, RandomKeyOp::create(b.ops, b.loc, getKeyType(b.ops),
                                 seed ? b.ops.getI64IntegerAttr(*seed)
                                      : IntegerAttr())};
}

static Tensor hashIn(Tensor key, const Operand &number) {
  return randomBits(key, {}, number);
}

/// Makes `loop` count its iterations, in a new last argument of both blocks.
static void addCounter(scf::WhileOp loop) {
  IRRewriter rewriter(loop);
  Location loc = loop.getLoc();
  Type index = rewriter.getIndexType();
  SmallVector<Value> inits = loop.getInits();
  inits.push_back(arith::ConstantIndexOp::create(rewriter, loc, 0));
  auto types = llvm::to_vector(loop.getResultTypes());
  types.push_back(index);
  auto counting = scf::WhileOp::create(rewriter, loc, types, inits);

  loop.getConditionOp().getArgsMutable().append(
      loop.getBeforeBody()->addArgument(index, loc));
  rewriter.setInsertionPoint(loop.getYieldOp());
  Value one = arith::ConstantIndexOp::create(rewriter, loc, 1);
  loop.getYieldOp().getResultsMutable().append(
      arith::AddIOp::create(rewriter, loc,
                            loop.getAfterBody()->addArgument(index, loc), one)
          .getResult());
  counting.getBefore().takeBody(loop.getBefore());
  counting.getAfter().takeBody(loop.getAfter());
  rewriter.replaceOp(loop, counting.getResults().drop_back());
}

void deriveKeys(ModuleOp module) {
  SmallVector<RandomKeyOp> keys;
  SmallVector<scf::WhileOp> loops;
  auto draws = [](Operation *op) {
    return op->walk([](RandomKeyOp) { return WalkResult::interrupt(); })
        .wasInterrupted();
  };
  for (func::FuncOp entry :
       llvm::make_filter_range(getEntryPoints(module), draws)) {
    entry.walk([&](RandomKeyOp key) { keys.push_back(key); });
    entry.walk([&](scf::WhileOp loop) { loops.push_back(loop); });
    Builder builder(entry);
    (void)entry.insertArgument(
        entry.getNumArguments(), getKeyType(builder, 2),
        builder.getDictionaryAttr(
            {NamedAttribute(kNameAttr, builder.getStringAttr(kRandomState)),
             NamedAttribute(kStateAttr, builder.getUnitAttr())}),
        builder.getUnknownLoc());
  }
  llvm::for_each(llvm::make_filter_range(loops, draws), addCounter);

  GraphBuilder b(module.getContext());
  for (auto [node, op] : llvm::enumerate(keys)) {
    auto entry = op->getParentOfType<func::FuncOp>();
    b.loc = op.getLoc();
    // What no loop changes is hashed once, before them all.
    b.ops.setInsertionPoint(entry.front().findAncestorOpInBlock(*op));
    Tensor given(b, entry.getArguments().back());
    Tensor seed = given.at(0, 0);
    if (IntegerAttr fixed = op.getSeedAttr())
      seed = b.getScalar(fixed).bitcast(seed.getElementType());
    Tensor key = hashIn(hashIn(seed, given.at(0, 1)),
                        op.getSeed() ? 0.0 : static_cast<double>(node + 1));
    b.ops.setInsertionPoint(op);
    for (Operation *inner = op; inner != entry; inner = inner->getParentOp())
      if (isa<scf::WhileOp>(inner->getParentOp()))
        key = hashIn(key,
                     Dim(DimSymbol{inner->getBlock()->getArguments().back()}));
    op.replaceAllUsesWith(key.getValue());
    b.discard(op);
  }
}

namespace {
struct DeriveKeysPass : impl::DeriveKeysPassBase<DeriveKeysPass> {
  void runOnOperation() override { deriveKeys(getOperation()); }
};
} // namespace

} // namespace kiln::composite
