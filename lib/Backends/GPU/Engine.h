// The kernels that multiply tiles: matmuls, convolutions and attention.
//
// A plan is what a schedule makes of a kernel: its tiles, its warps and its
// shared memory. The cost model, the verifier and the tiling all read it.

#pragma once

#include "Encoding.h"
#include "Multiplier.h"
#include "Nests.h"

namespace kiln::gpu {

/// What a block takes of a multiprocessor.
struct Resources {
  /// The warps that compute.
  int64_t warps;
  int64_t sharedBytes;
  /// For each thread's sums and operands, without its addresses.
  int64_t registers;
};

struct ContractionPlan {
  /// For the contraction as it is once split, packed and encoded.
  ContractionPlan(const Contraction &contraction, ScheduleAttr schedule);

  Resources getResources() const;

  ScheduleAttr schedule;
  bool hasScale;
  std::optional<Encoding> encoding;
  /// With an encoding, the right operand is its words.
  Matrix lhs, rhs;
  MatrixShape lhsTile, rhsTile;
};

/// Features are padded with zeros to a power of two.
struct AttentionPlan {
  AttentionPlan(KernelAnalysis &analysis, const Attention &attention,
                ScheduleAttr schedule);

  /// Queries by keys, and weights by values.
  Multiplier getScorer() const;
  Multiplier getMixer() const;
  Resources getResources() const;

  ScheduleAttr schedule;
  Matrix queries, keys, values;
  MatrixShape queryTile, keyTile, valueTile, weightTile;
};

/// The loop that `slices` cuts up: that of the groups, or else the longest
/// along the depth.
const Loop &getSlicedLoop(const Contraction &contraction);
/// Whether that many slices are each a whole number of steps of `depth`.
bool canSlice(const Contraction &contraction, int64_t slices, int64_t depth);

bool hasEngineTypes(const Product &product);
/// Whether the weights can only be multiplied once they are encoded.
bool needsBits(const Product &product);
bool suitsEngine(const Contraction &contraction);
bool suitsEngine(AttentionOp op);
bool canPack(const Contraction &contraction, ArrayRef<LaunchOp> launches);
/// The least `bits` that the weights fit, or 0 if they cannot be given any.
int64_t findLeastBits(const Contraction &contraction,
                      ArrayRef<LaunchOp> launches);
bool canBeSparse(const Contraction &contraction, ArrayRef<LaunchOp> launches);
/// Whether the module around `op` lets products of f32 round to TF32.
bool allowsTF32(Operation *op);

/// Why a kernel that suits the engine cannot obey a schedule, if it cannot.
/// The values of its weights are not looked at.
using Obstacle = std::optional<std::string>;
Obstacle findObstacle(const Contraction &contraction, ScheduleAttr schedule,
                      ArrayRef<LaunchOp> launches, const GpuTarget &target);
Obstacle findObstacle(KernelAnalysis &analysis, const Attention &attention,
                      ScheduleAttr schedule, const GpuTarget &target);
/// The same for one product of numbers of `type`. `schedule` may be null.
Obstacle findObstacle(tile::DotOp dot, Type type, ScheduleAttr schedule,
                      const GpuTarget &target);

/// Whether two schedules of a contraction lay out its weights alike.
bool haveSameWeights(ScheduleAttr first, ScheduleAttr second);
/// Adds the variants for few rows that the cost model finds worth having.
void addVariants(ModuleOp module, const GpuTarget &target);

/// Null if the kernel is better off as a map, or can only be one.
ScheduleAttr selectEngineSchedule(KernelAnalysis &analysis,
                                  ArrayRef<LaunchOp> launches,
                                  const GpuTarget &target);
LogicalResult verifyEngineSchedule(KernelAnalysis &analysis,
                                   ScheduleAttr schedule,
                                   ArrayRef<LaunchOp> launches,
                                   const GpuTarget &target, Refusal refuse);

} // namespace kiln::gpu
