// The kernels that multiply tiles: matmuls, convolutions and attention.
//
// A plan is what a schedule makes of a kernel: its tiles, its warps and its
// shared memory. The cost model, the verifier and the tiling all read it.

#pragma once

#include "Encoding.h"
#include "Multiplier.h"
#include "Nests.h"

#include "kiln/Target/Target.h"

namespace kiln::gpu {

/// What a block takes of a multiprocessor.
struct Resources {
  int64_t getThreads() const { return warps * kMmaLanes; }

  /// The warps that compute.
  int64_t warps;
  int64_t sharedBytes;
  /// For each thread's sums and operands, without its addresses.
  int64_t registers;
};

struct ContractionPlan {
  /// For the contraction as it is once split, packed and encoded.
  ContractionPlan(const Contraction &contraction, const Schedule &schedule);

  Resources getResources() const;

  Schedule schedule;
  bool hasScale;
  std::optional<Encoding> encoding;
  /// With an encoding, the right operand is its words.
  Matrix lhs, rhs;
  MatrixShape lhsTile, rhsTile;
};

/// Features are padded with zeros to a power of two.
struct AttentionPlan {
  AttentionPlan(KernelAnalysis &analysis, const Attention &attention,
                const Schedule &schedule);

  /// Queries by keys, and weights by values.
  Multiplier getScorer() const;
  Multiplier getMixer() const;
  Resources getResources() const;

  Schedule schedule;
  Matrix queries, keys, values;
  MatrixShape queryTile, keyTile, valueTile, weightTile;
};

/// The loop that split-K cuts up: that of the groups, or else the longest
/// along K.
const Loop &getSplitKLoop(const Contraction &contraction);
/// Whether that many parts of K are each a whole number of steps of `k`.
bool canSplitK(const Contraction &contraction, int64_t splitK, int64_t k);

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
using ErrorMessage = std::optional<std::string>;
ErrorMessage checkLegality(const Contraction &contraction,
                           const Schedule &schedule,
                           ArrayRef<LaunchOp> launches,
                           const GpuTarget &target);
ErrorMessage checkLegality(KernelAnalysis &analysis, const Attention &attention,
                           const Schedule &schedule, const GpuTarget &target);
/// The same for one product of numbers of `type`.
ErrorMessage checkLegality(tile::DotOp dot, Type type,
                           const std::optional<Schedule> &schedule,
                           const GpuTarget &target);

/// Whether no side of a product of `type` is too short for `mma.sync`.
bool fitsTensorCores(tile::DotOp dot, Type type);

/// Gives schedules to the products of a tile kernel that have none.
class DotScheduler {
public:
  DotScheduler(func::FuncOp kernel, const GpuTarget &target);
  /// For numbers of `type`. Those narrower than f32 must fit tensor cores.
  Schedule choose(tile::DotOp dot, Type type) const;

private:
  const GpuTarget &target;
  int64_t warps;
  bool hasWholeRows;
  std::optional<int64_t> stages;
};

/// Whether two schedules of a contraction lay out its weights alike.
bool haveSameWeights(const Schedule &first, const Schedule &second);
/// Adds the variants for few rows that the cost model finds worth having.
void addVariants(ModuleOp module, const GpuTarget &target);

/// None if the kernel is better off as a map, or can only be one.
std::optional<Schedule> selectEngineSchedule(KernelAnalysis &analysis,
                                             ArrayRef<LaunchOp> launches,
                                             const GpuTarget &target);
LogicalResult verifyEngineSchedule(KernelAnalysis &analysis,
                                   const Schedule &schedule,
                                   ArrayRef<LaunchOp> launches,
                                   const GpuTarget &target);

SearchSpaces listSearchSpaces(ModuleOp module, const GpuTarget &target);
ScheduledWork getScheduledWork(func::FuncOp kernel);

} // namespace kiln::gpu
