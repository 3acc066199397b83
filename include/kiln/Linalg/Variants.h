// Copies of a contraction's kernel for few rows, among which the host program
// chooses:
//
//   %few = kiln.launch @kernels::@matmul_rows4(%x, %w) sizes(%n)
//   %any = kiln.launch @kernels::@matmul(%x, %w) sizes(%n)
//   %y = arith.select %n_is_at_most_4, %few, %any
//
// A variant is right for any number of rows, and differs only in its schedule.
// That packs constant weights as the general kernel does, so the artifact holds
// them once. kiln-plan-memory runs only the launch that is selected.

#pragma once

#include "kiln/Dialect/Schedule.h"
#include "kiln/Linalg/Analysis.h"

#include <functional>

namespace kiln::codegen {

/// On a variant: the name of its general kernel, and the most rows it gets.
constexpr llvm::StringLiteral kVariantOfAttr = "kiln.variant_of";
constexpr llvm::StringLiteral kMaxRowsAttr = "kiln.max_rows";

/// None unless `kernel` is a variant.
std::optional<int64_t> getMaxRows(func::FuncOp kernel);
/// The schedule of a variant's general kernel, or null if it has none yet.
ScheduleAttr getGeneralSchedule(func::FuncOp variant);

/// Whether the rows are dynamic, and few of them are typical or not ruled out.
bool mayHaveFewRows(const Contraction &contraction);

/// The time that `rows` take in the variant for `maxRows`, or in the general
/// kernel if that is none.
using VariantCost =
    std::function<double(std::optional<int64_t> maxRows, int64_t rows)>;

/// Adds a variant for each of `limits`, which descend, where that is clearly
/// faster, and one for a typical number of rows that is small. `getCost` gives
/// null for a contraction that is to have none.
void addVariants(
    ModuleOp module, ArrayRef<int64_t> limits,
    function_ref<VariantCost(const Contraction &, ArrayRef<LaunchOp>)> getCost);

} // namespace kiln::codegen
