// Optimises and compiles LLVM modules, and links them in this process.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Error.h"
#include "llvm/Target/TargetMachine.h"

#include <string>

namespace kiln {

/// `pipeline` is spelled as for `opt`. `machine` may be null.
void runLLVMPasses(llvm::Module &module, llvm::StringRef pipeline,
                   llvm::TargetMachine *machine);

/// The back end changes `module`, so this comes last.
std::string emitCode(llvm::Module &module, llvm::TargetMachine &machine,
                     llvm::CodeGenFileType type);

/// The last of `objects` is empty. It becomes a stand-in for the target's libm,
/// which need not be on this machine, so that the result names the real one.
llvm::Expected<std::string>
linkSharedObject(llvm::ArrayRef<std::string> objects);

} // namespace kiln
