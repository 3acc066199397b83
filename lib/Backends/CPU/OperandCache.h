// Keeps the copies of a product's operands for the thread's next task.
//
// A kernel that is written for a GPU loads its operands a tile at a time, and
// tasks that follow each other often load the same ones: a column of B, or the
// keys of one head. So each step of the loop has a slot, which is tagged with
// the scalars that its tile was computed from.

#pragma once

#include "Lowering.h"

namespace kiln::cpu {

/// As `lowering.spill`, for an operand of `dot`.
Spilled spillThroughCache(Lowering &lowering, tile::DotOp dot, Value operand,
                          ArrayRef<Dim> extents);

} // namespace kiln::cpu
