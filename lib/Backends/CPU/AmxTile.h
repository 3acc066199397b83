// The register tile of Intel's AMX, whose eight registers each hold a matrix of
// 16 rows of 64 bytes. One instruction does the work of 256 `dot4` or `bfdot`.
//
// Its operands are theirs too: a step of B is up to 16 parts, which are the
// rows of its matrices. The sums can only leave their registers through memory.

#pragma once

#include "Prefetch.h"

namespace kiln::cpu {

/// Rows in memory that lie `pitch` of the buffer's elements apart.
struct Matrix {
  Buffer buffer;
  Dim start;
  int64_t pitch;
  /// That of the numbers, with their sign.
  Type type;
};

struct AmxTile {
  /// The rows of a register, and the 32-bit words in each.
  static constexpr int64_t kSide = 16, kRegisters = 8;

  /// Whole registers cover the rows, so memory must have room for the excess.
  int64_t getHeight() const { return llvm::divideCeilSigned(rows, kSide); }
  int64_t countRegisters() const {
    return getHeight() * vectors + getHeight() + vectors;
  }

  /// sums = lhs * rhs, over so many `steps`.
  void multiply(KernelBuilder &b, const Matrix &lhs, const Matrix &rhs,
                const Matrix &sums, const Dim &steps, int64_t unroll,
                EachRound eachRound) const;

  int64_t rows, vectors, parts = kSide;
};

} // namespace kiln::cpu
