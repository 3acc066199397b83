// One block of a contraction by Strassen's algorithm. The sums of A are staged
// once for the block's rows, and the kernel's last argument has those of B.

#include "kiln/Tile/Strassen.h"
#include "Algorithms.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace kiln::codegen {

namespace {
/// Product i multiplies sum `lhs[i]` of A by sum `rhs[i]` of B.
struct Scheme {
  ArrayRef<Strassen::Sum> sumsOfA;
  std::array<int8_t, 8> lhs, rhs;
  /// The sign of each product in each quarter of the result.
  std::array<std::array<int8_t, 8>, 4> results;
};

constexpr Strassen::Sum kSumsOfA[] = {
    {1, 0, 0, 0}, {0, 1, 0, 0},  {1, 1, -1, -1}, {0, 0, 0, 1},
    {0, 0, 1, 1}, {-1, 0, 1, 1}, {1, 0, -1, 0}};
constexpr Scheme kSeven{.sumsOfA = kSumsOfA,
                        .lhs = {0, 1, 2, 3, 4, 5, 6},
                        .rhs = {0, 1, 2, 3, 4, 5, 6},
                        .results = {{{1, 1, 0, 0, 0, 0, 0},
                                     {1, 0, 1, 0, 1, 1, 0},
                                     {1, 0, 0, -1, 0, 1, 1},
                                     {1, 0, 0, 0, 1, 1, 1}}}};

constexpr Strassen::Sum kQuarters[] = {
    {1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}};
constexpr Scheme kEight{.sumsOfA = kQuarters,
                        .lhs = {0, 1, 1, 0, 2, 3, 3, 2},
                        .rhs = {0, 1, 2, 7, 0, 1, 2, 7},
                        .results = {{{1, 1, 0, 0, 0, 0, 0, 0},
                                     {0, 0, 1, 1, 0, 0, 0, 0},
                                     {0, 0, 0, 0, 1, 1, 0, 0},
                                     {0, 0, 0, 0, 0, 0, 1, 1}}}};

class StrassenAlgorithm {
public:
  StrassenAlgorithm(TileBuilder &b, const Contraction &c,
                    const ContractionTiling &tiling, const Span &rows,
                    const Span &columns)
      : b(b), tiling(tiling), rows(rows), columns(columns), type(c.accumulator),
        k(c.k[0].size.getStaticSize()), steps(k / tiling.k),
        halfStep(tiling.k / 2), width(tiling.columns.unit / 2),
        mostRows(tiling.rows.size / 2), run(tiling.strassen->run),
        pairs(b.pin(Dim::ceilDiv(columns.count, 2 * width))),
        input(b.getView(c.a.memory, {c.rows, c.k})) {}

  Value build() {
    allocate();
    Slice flag{verdict, {0, 0}, {1, 1}};
    b.cached(rows.first, [&] {
      setVerdict(measureRows());
      b.store(isEven, flag);
      withScheme([&](const Scheme &scheme) { stage(scheme); });
    });
    setVerdict(b.extract(b.load(flag)));

    productCount =
        b.select(isEven, 7, b.select(b.isLess(upperRows, rows.count), 8, 4));
    b.loop(0, steps, [&](const Dim &step) {
      b.loop(0, pairs, [&](const Dim &pair) {
        b.loop(0, productCount,
               [&](const Dim &product) { multiply(step, pair, product); });
      });
    });
    withScheme([&](const Scheme &scheme) { combine(scheme); });
    return b.load({sums,
                   {0, 0},
                   {tiling.rows.size, tiling.columns.size},
                   {rows.count, columns.count}});
  }

private:
  void allocate() {
    auto allocateMatrix = [&](Type element, int64_t count, int64_t length) {
      View view = b.allocate(element, count * length);
      view.axes = {{{count, length}}, {{length, 1}}};
      return view;
    };
    verdict = allocateMatrix(b.getI1Type(), 1, 1);
    norms = allocateMatrix(type, tiling.rows.size, 1);
    sums = allocateMatrix(type, tiling.rows.size, tiling.columns.size);

    int64_t height = tiling.strassen->height;
    int64_t tiles = llvm::divideCeilSigned(mostRows, height);
    int64_t size = tiles * height * halfStep, count = std::ssize(kSumsOfA);
    staged = b.allocate(type, steps * count * size);
    staged.axes = {{{steps, count * size}},
                   {{count, size}},
                   {{tiles, height * halfStep}, {height, run}},
                   {{halfStep / run, height * run}, {run, 1}}};

    size = mostRows * width, count = std::ssize(kEight.rhs);
    int64_t mostPairs = tiling.columns.size / (2 * width);
    products = b.allocate(type, mostPairs * count * size);
    products.axes = {{{mostPairs, count * size}},
                     {{count, size}},
                     {{mostRows, width}},
                     {{width, 1}}};
  }

  /// A few rows that take the eight products are all upper ones, and need four.
  void setVerdict(Value holds) {
    isEven = holds;
    Dim half = Dim::ceilDiv(rows.count, 2);
    upperRows = b.pin(b.select(b.isLess(mostRows, rows.count), half,
                               b.select(isEven, half, rows.count)));
  }

  void withScheme(function_ref<void(const Scheme &)> body) {
    b.when(isEven, [&] { body(kSeven); }, [&] { body(kEight); });
  }

  Value scalar(double value) { return b.getScalar(type, value); }

  /// Some sign must be positive.
  Value addUp(ArrayRef<int8_t> signs, ValueRange terms) {
    Value sum;
    for (auto [sign, term] : llvm::zip_equal(signs, terms))
      if (sign > 0)
        sum = sum ? b.map<arith::AddFOp>(sum, term) : term;
    for (auto [sign, term] : llvm::zip_equal(signs, terms))
      if (sign < 0)
        sum = b.map<arith::SubFOp>(sum, term);
    return sum;
  }

  //===--------------------------------------------------------------------===//
  // Rows
  //===--------------------------------------------------------------------===//

  /// Stores the norm of a row, rounded down to a power of two, and says whether
  /// the row is even.
  Value measureRow(const Dim &row) {
    using enum arith::CmpFPredicate;
    auto sumOf = [&](Value terms) {
      return b.extract(b.reduce(vector::CombiningKind::ADD, terms, 1));
    };
    Value x = b.load({input, {rows.first + row, 0}, {1, k}, {1, k}});
    Value energy = sumOf(b.map<arith::MulFOp>(x, x));
    Value norm = b.map<math::SqrtOp>(energy);

    constexpr int32_t kExponent = 0x7f800000;
    Value bits = b.convert<arith::BitcastOp>(norm, b.getI32Type());
    bits = b.map<arith::AndIOp>(bits, b.getScalar(b.getI32Type(), kExponent));
    b.store(b.convert<arith::BitcastOp>(bits, type), {norms, {row, 0}, {1, 1}});

    // No term counts for more than a share of the norm, so it takes many to
    // make up half of it. The limit is never 0, lest a faint row pass for
    // zeros.
    constexpr double kSafeEnergy = 1e30;
    Value limit = b.map<arith::MaxNumFOp>(
        b.map<arith::MulFOp>(norm, scalar(0.5 / Strassen::kFewestTerms)),
        scalar(1 / kSafeEnergy));
    Value size = b.map<math::AbsFOp>(x);
    Value total = sumOf(b.map<arith::SelectOp>(
        b.map<arith::CmpFOp>(OGT, size, limit), limit, size));
    Value isSpread = b.map<arith::CmpFOp>(
        OGE, total, b.map<arith::MulFOp>(norm, scalar(0.5)));
    Value isSafe = b.map<arith::AndIOp>(
        b.map<arith::CmpFOp>(OGT, energy, scalar(1 / kSafeEnergy)),
        b.map<arith::CmpFOp>(OLT, energy, scalar(kSafeEnergy)));
    return b.map<arith::OrIOp>(b.map<arith::AndIOp>(isSpread, isSafe),
                               b.map<arith::CmpFOp>(OEQ, total, scalar(0)));
  }

  Value measureRows() {
    Value flag = b.analysis.kernel.getArguments().end()[-2];
    Value pays = b.make<arith::AndIOp>(
        b.isLess(0, toDim(b.loadIndex(flag, 0))),
        b.isLess(tiling.strassen->fewestRows - 1, rows.count));
    return b.loop(0, b.select(pays, rows.count, 0), 1, pays,
                  [&](const Dim &row, ValueRange all) {
                    return Values{
                        b.make<arith::AndIOp>(all[0], measureRow(row))};
                  })[0];
  }

  /// Calls `body` with each upper row and the lower one that goes with it. The
  /// last of those may have a count of 0.
  void forEachPairOfRows(function_ref<void(ArrayRef<Span>)> body) {
    b.loop(0, upperRows, [&](const Dim &row) {
      Dim lower = b.pin(row + upperRows);
      body({{row, 1}, {lower, b.select(b.isLess(lower, rows.count), 1, 0)}});
    });
  }

  /// Null where rows are not scaled.
  Value getNorm(const Scheme &scheme, const Span &row) {
    if (&scheme != &kSeven)
      return nullptr;
    return b.extract(b.load({norms, {row.first, 0}, {1, 1}, {row.count, 1}}));
  }

  Value scale(Value tile, Value factor) {
    return factor ? b.map<arith::MulFOp>(tile, factor) : tile;
  }

  void stage(const Scheme &scheme) {
    forEachPairOfRows([&](ArrayRef<Span> both) {
      Values factors = llvm::map_to_vector(both, [&](const Span &row) -> Value {
        Value norm = getNorm(scheme, row);
        if (!norm)
          return nullptr;
        return b.map<arith::SelectOp>(
            b.map<arith::CmpFOp>(arith::CmpFPredicate::OEQ, norm, scalar(0)),
            scalar(0), b.map<arith::DivFOp>(scalar(1), norm));
      });
      b.loop(0, steps, [&](const Dim &step) {
        b.loop(0, halfStep / run, [&](const Dim &index) {
          Values quarters = llvm::map_to_vector(llvm::seq(4), [&](int i) {
            const Span &row = both[i / 2];
            Dim term = step * tiling.k + i % 2 * halfStep + index * run;
            return scale(b.load({input,
                                 {rows.first + row.first, term},
                                 {1, run},
                                 {row.count, run}}),
                         factors[i / 2]);
          });
          for (auto [slot, sum] : llvm::enumerate(scheme.sumsOfA))
            b.store(addUp(sum, quarters),
                    {staged,
                     {step, slot, both[0].first, index * run},
                     {1, run},
                     {1, run}});
        });
      });
    });
  }

  //===--------------------------------------------------------------------===//
  // Products
  //===--------------------------------------------------------------------===//

  /// Entry `product` of a list in the scheme that is in use.
  Dim lookUp(std::array<int8_t, 8> Scheme::*list, const Dim &product) {
    auto getBytes = [&](const Scheme &scheme) {
      return llvm::bit_cast<int64_t>(scheme.*list);
    };
    Value bytes =
        b.materialize(b.select(isEven, getBytes(kSeven), getBytes(kEight)));
    return toDim(b.make<arith::AndIOp>(
        b.make<arith::ShRUIOp>(bytes, b.materialize(8 * product)),
        b.materialize(0xff)));
  }

  /// Which of all the sums of B a product reads.
  Dim locateWeights(const Dim &step, const Dim &pair, const Dim &product) {
    Dim first = b.divide(columns.first, 2 * width).first;
    return ((first + pair) * steps + step) * std::ssize(Strassen::kSumsOfB) +
           lookUp(&Scheme::rhs, product);
  }

  /// The same for the product after it, which may be the next task's.
  Dim locateNextWeights(const Dim &step, const Dim &pair, const Dim &product) {
    return b.select(b.isLess(product + 1, productCount),
                    locateWeights(step, pair, Dim::min(product + 1, 7)),
                    b.select(b.isLess(pair + 1, pairs),
                             locateWeights(step, pair + 1, 0),
                             b.select(b.isLess(step + 1, steps),
                                      locateWeights(step + 1, 0, 0),
                                      locateWeights(0, pairs, 0))));
  }

  void multiply(const Dim &step, const Dim &pair, const Dim &product) {
    Value constant = b.analysis.kernel.getArguments().back();
    int64_t size = halfStep * width;
    View weights{b.getArgument(constant), type, 0, {}};
    weights.axes = {{{getTensorType(constant).getNumElements() / size, size}},
                    {{halfStep, width}},
                    {{width, 1}}};
    if (tiling.strassen->prefetches)
      tile::PrefetchOp::create(
          b, weights.buffer,
          b.materialize(locateNextWeights(step, pair, product) * size), size);
    Value lhs = b.load({staged,
                        {step, lookUp(&Scheme::lhs, product), 0, 0},
                        {mostRows, halfStep},
                        {upperRows, halfStep}});
    Value rhs = b.load({weights,
                        {locateWeights(step, pair, product), 0, 0},
                        {halfStep, width},
                        {halfStep, width}});
    Slice total{
        products, {pair, product, 0, 0}, {mostRows, width}, {upperRows, width}};
    Slice before = total;
    before.mask = b.isLess(0, step);
    b.store(
        b.dot(lhs, rhs,
              steps == 1 ? b.broadcast(scalar(0), total.shape) : b.load(before),
              halfStep, tiling.dot),
        total);
  }

  void combine(const Scheme &scheme) {
    forEachPairOfRows([&](ArrayRef<Span> both) {
      Values factors = llvm::map_to_vector(
          both, [&](const Span &row) { return getNorm(scheme, row); });
      b.loop(0, pairs, [&](const Dim &pair) {
        Values terms;
        for (int64_t i : llvm::seq(std::ssize(scheme.rhs)))
          terms.push_back(b.load(
              {products, {pair, i, both[0].first, 0}, {1, width}, {1, width}}));
        for (auto [i, signs] : llvm::enumerate(scheme.results)) {
          const Span &row = both[i / 2];
          b.store(scale(addUp(signs, terms), factors[i / 2]),
                  {sums,
                   {row.first, (2 * pair + i % 2) * width},
                   {1, width},
                   {row.count, width}});
        }
      });
    });
  }

  TileBuilder &b;
  const ContractionTiling &tiling;
  Span rows, columns;
  Type type;
  int64_t k, steps, halfStep, width;
  /// The most upper rows, and the terms that are staged at once.
  int64_t mostRows, run;
  /// Of panels.
  Dim pairs;
  View input;

  /// Whether the block takes the seven products.
  Value isEven;
  Dim upperRows, productCount;
  /// In scratch. `staged` is [step][sum][row][term], and `products` is
  /// [pair][product][row][column].
  View verdict, norms, staged, products, sums;
};
} // namespace

Value multiplyByStrassen(TileBuilder &b, const Contraction &contraction,
                         const ContractionTiling &tiling, const Span &rows,
                         const Span &columns) {
  return StrassenAlgorithm(b, contraction, tiling, rows, columns).build();
}

} // namespace kiln::codegen
