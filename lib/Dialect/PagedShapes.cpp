// The shape functions of the ops on a paged cache.

#include "ShapeChecks.h"

namespace kiln {

/// Checks the rank, and that only the first `dynamic` sizes may be dynamic.
static LogicalResult checkForm(Value tensor, int64_t rank, int64_t dynamic,
                               StringRef form, ShapeContext &context) {
  ArrayRef<int64_t> shape = getTensorType(tensor).getShape();
  if (std::ssize(shape) == rank &&
      llvm::all_of(shape.drop_front(dynamic),
                   [](int64_t size) { return size > 0; }))
    return success();
  return context.fail(
      formatv("needs {0}, not {1}", form, toString(context.getShape(tensor))));
}

/// Checks the cache, and the tensors that give each of `tokens` its place.
template <typename Adaptor>
static LogicalResult checkPlaces(Adaptor op, const Dim &tokens,
                                 ShapeContext &context) {
  constexpr int64_t kWidestVector = 16;
  if (failed(checkForm(op.getCache(), 4, 1,
                       "a cache of blocks, each of a fixed [heads, features, "
                       "tokens]",
                       context)) ||
      failed(checkForm(op.getTable(), 2, 2, "a table of [sequences, blocks]",
                       context)))
    return failure();
  Shape cache = context.getShape(op.getCache());
  if (cache[3].getStaticSize() % kWidestVector != 0)
    return context.fail("a block must hold a multiple of 16 tokens, not " +
                        cache[3].str());
  for (Value list : {op.getSequences(), op.getPositions()})
    if (failed(checkForm(list, 1, 1, "a list of one index for each token",
                         context)) ||
        failed(context.require(context.getShape(list)[0], Equal, tokens,
                               "there are {0} indices for {1} tokens")))
      return failure();
  Dim entries = Dim::product(context.getShape(op.getTable()));
  if (failed(
          context.require(1, AtMost, cache[0],
                          "the cache has {1} blocks, and needs {0} or more")))
    return failure();
  return context.require(1, AtMost, entries,
                         "the table has {1} entries, and needs {0} or more");
}

constexpr StringRef kTokensForm = "tokens, each of a fixed [heads, features]";

Inferred CacheWriteOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkForm(op.getKey(), 3, 1, kTokensForm, context)) ||
      failed(checkForm(op.getValue(), 3, 1, kTokensForm, context)))
    return failure();
  Shape key = context.getShape(op.getKey());
  Shape value = context.getShape(op.getValue());
  Shape cache = context.getShape(op.getCache());
  if (failed(checkPlaces(op, key[0], context)) ||
      failed(context.require(key[0], Equal, value[0],
                             "there are {0} keys but {1} values")))
    return failure();
  if (key[1] != cache[1] || value[1] != cache[1] ||
      key[2] + value[2] != cache[2])
    return context.fail(
        formatv("keys of {0} and values of {1} do not fit a cache of {2}",
                toString(key), toString(value), toString(cache)));
  return SymbolicType{cache, getTensorType(op.getCache()).getElementType()};
}

Inferred PagedAttentionOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkForm(op.getQuery(), 3, 1, kTokensForm, context)))
    return failure();
  Shape shape = context.getShape(op.getQuery());
  if (failed(checkPlaces(op, shape[0], context)))
    return failure();
  Shape cache = context.getShape(op.getCache());
  if (shape[1].getStaticSize() % cache[1].getStaticSize() != 0 ||
      cache[2].isAtMost(shape[2]))
    return context.fail(formatv("queries of {0} do not fit a cache of {1}",
                                toString(shape), toString(cache)));
  if (op.getSoftcap() && !(op.getSoftcap()->convertToDouble() > 0))
    return context.fail("softcap must be positive");

  shape[2] = cache[2] - shape[2];
  if (op.getParts()) {
    Dim parts = context.getSizes(ShapedType::kDynamic, op.getParts())[0];
    if (failed(context.require(1, AtMost, parts,
                               "there are {1} parts, and must be {0} or more")))
      return failure();
    shape = {shape[0], shape[1], parts, shape[2] + 1};
  }
  return SymbolicType{shape, getTensorType(op.getQuery()).getElementType()};
}

Inferred MergeAttentionOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkForm(op.getInput(), 4, 3,
                       "[tokens, heads, parts] of a fixed size", context)))
    return failure();
  Shape shape = context.getShape(op.getInput());
  return SymbolicType{{shape[0], shape[1], shape[3] - 1},
                      getTensorType(op.getInput()).getElementType()};
}

} // namespace kiln
