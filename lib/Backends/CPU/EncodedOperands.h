// The operands of a contraction with an encoding: stages rows of A in scratch,
// decodes panels of B in registers, and runs the register tile over them.

#pragma once

#include "AmxTile.h"
#include "Encoding.h"
#include "Prefetch.h"
#include "RegisterTile.h"

#include "kiln/Tile/Blocks.h"

namespace kiln::cpu {

class EncodedOperands {
public:
  /// Reserves scratch for `rows` rows.
  EncodedOperands(KernelBuilder &b, const Encoding &encoding, int64_t rows,
                  int64_t unroll);

  /// Puts the row of A at `point` in a slot of scratch.
  void stage(const Dim &slot, const Position &point);

  /// Runs `body`, in which `multiply` finds the first `vectors` of `panel` as
  /// floats or bytes in scratch. The sums are the same to the last bit.
  void withConverted(const Dim &panel, int64_t vectors,
                     function_ref<void()> body);

  /// The sums of the rows in `slots` by the first `vectors` of a panel, which
  /// is counted through all batches.
  Values multiply(ArrayRef<Dim> slots, const Dim &panel, int64_t vectors,
                  EachRound eachRound);

  /// The same with AMX. In EncodedAmx.cpp.
  void multiplyInto(const Matrix &sums, AmxTile tile, const Span &slots,
                    const Dim &panel, EachRound eachRound);

  /// What to fetch ahead of time while so many `tiles` work on `panel`.
  Stream getStream(const Dim &panel, const Dim &tiles);

private:
  /// A tile, and where it is in its operands.
  struct Cursor {
    RegisterTile tile;
    SmallVector<Dim, 8> rows;
    Buffer weights;
    Dim offset;
    /// For weights that become floats: each vector's zero points, if any.
    Values zeros = {};
    /// The steps of K before it.
    Dim steps = 0;

    Cursor advance(const Dim &words, const Dim &bytes, const Dim &more) const;
  };

  void copyElements(const Dim &source, Buffer to, const Dim &first);
  Value decodeA(Value elements, Type type);
  void packSigns(const Dim &source, const Dim &word);
  Value sumRow(const Dim &word);
  Value countNonFinite(const Dim &word, int64_t count);

  Value loadB(const Cursor &at, int64_t offset, Type type, int64_t count);
  Value decodeB(const Cursor &at, int64_t vector, int64_t part);
  Value convertB(const Cursor &at, Value lanes, int64_t vector, int64_t plane);
  Value loadParameter(const Cursor &at, const Reading &parameter,
                      int64_t offset, int64_t vector);
  Value loadRowTerm(const Dim &word, Type type);

  Cursor enterGroup(const Cursor &at, const Dim &index);
  Cursor enterStep(const Cursor &at, const Dim &index) const;
  Lanes locateConverted(const Cursor &at, int64_t vector, int64_t part) const;

  Values step(const Cursor &at, ValueRange sums);
  Values startGroup(const Cursor &at);
  Values multiplyGroup(const Cursor &at, EachRound eachRound);
  void multiplyGroupInto(const Matrix &sums, AmxTile tile, const Cursor &at,
                         EachRound eachRound);
  Values multiplyListed(const Cursor &at, const Dim &panel, ValueRange sums,
                        EachRound eachRound);
  Values addSkipped(const Cursor &at, const Dim &panel, Values sums);
  Value scale(const Cursor &at, int64_t index, Value sums, Value totals);
  Value correct(const Cursor &at, int64_t index, Value sums);

  KernelBuilder &b;
  Encoding e;
  const Product &c;
  Encoding::RowLayout row;
  Encoding::GroupLayout group;
  int64_t width, unroll;
  /// The words from one row in scratch to the next.
  int64_t pitch;
  /// The same scratch, as 32-bit words and as the elements of the instruction.
  Buffer words, elements;
  /// One row of booleans, before they become bits.
  Buffer signs;
  /// One decoded panel, but only within `withConverted`.
  Buffer converted;
  Buffer panels, listStarts, listWords, listSteps;
};

} // namespace kiln::cpu
