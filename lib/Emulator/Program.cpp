// Decodes inline PTX, and NVVM intrinsics by way of the PTX that they stand
// for.

#include "Program.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

namespace kiln::emulator {
namespace {

struct Match {
  std::vector<uint32_t> choices;
  std::vector<std::string_view> texts;
};

/// See `Instruction::pattern`.
bool match(std::string_view pattern, std::string_view text, Match &found) {
  size_t literal = std::min(pattern.find_first_of("(#"), pattern.size());
  if (!text.starts_with(pattern.substr(0, literal)))
    return false;
  pattern.remove_prefix(literal);
  text.remove_prefix(literal);
  if (pattern.empty())
    return text.empty();

  auto matchRest = [&](size_t end, uint32_t choice, std::string_view taken) {
    if (!match(pattern.substr(end + 1), text.substr(taken.size()), found))
      return false;
    found.choices.insert(found.choices.begin(), choice);
    found.texts.insert(found.texts.begin(), taken);
    return true;
  };
  if (pattern[0] == '#') {
    std::string_view digits =
        text.substr(0, text.find_first_not_of("0123456789"));
    return !digits.empty() &&
           matchRest(0, std::strtoul(std::string(digits).c_str(), nullptr, 10),
                     digits);
  }
  size_t close = pattern.find(')');
  for (size_t at = 1, choice = 0; at <= close; ++choice) {
    size_t end = pattern.find_first_of("|)", at);
    std::string_view option = pattern.substr(at, end - at);
    if (text.starts_with(option) && matchRest(close, choice, option))
      return true;
    at = end + 1;
  }
  return false;
}

/// In `ptx`, `&N` is what group N of the pattern matched, `$*` is every slot,
/// and `$3..` is those from 3 on, but for a cache hint and its flag.
struct Intrinsic {
  std::string_view pattern, ptx;
};

constexpr Intrinsic intrinsics[] = {
    {"read.ptx.sreg.(tid|ntid|ctaid|nctaid).(x|y|z)", "mov.u32 $0, %&0.&1"},
    {"read.ptx.sreg.laneid", "mov.u32 $0, %laneid"},
    {"read.ptx.sreg.warpsize", "mov.u32 $0, 32"},
    {"exit", "exit"},

    {"barrier.cta.(sync|arrive)(.aligned|).(all|count)", "barrier.&0&1 $*"},
    {"bar.warp.sync", "bar.warp.sync $0"},
    {"membar.(cta|gl|sys)", "membar.&0"},
    {"shfl.sync.(up|down|bfly|idx).(f32|i32)",
     "shfl.sync.&0.b32 $0, $2, $3, $4, $1"},
    {"shfl.sync.(up|down|bfly|idx).(f32|i32)p",
     "shfl.sync.&0.b32 $0|$1, $3, $4, $5, $2"},
    {"vote.(all|any).sync", "vote.sync.&0.pred $0, $2, $1"},
    {"vote.ballot.sync", "vote.sync.ballot.b32 $0, $2, $1"},
    {"elect.sync", "elect.sync $*"},

    {"(ex2|lg2|rsqrt|sqrt|rcp).approx(.ftz|).(f32|f)", "&0.approx&1.f32 $*"},
    {"div.(approx|full)(.ftz|)(.f|)", "div.&0&1.f32 $*"},
    {"f2tf32.rna", "cvt.rna.tf32.f32 $*"},
    {"ff2(f16|bf16)x2.rn", "cvt.rn.&0x2.f32 $*"},

    {"cp.async.(ca|cg).shared.global.#",
     "cp.async.&0.shared.global [$0], [$1], &1"},
    {"cp.async.(ca|cg).shared.global.#.s",
     "cp.async.&0.shared.global [$0], [$1], &1, $2"},
    {"cp.async.(commit|wait).(group|all)", "cp.async.&0_&1 $*"},
    {"cp.async.bulk.tensor.g2s.cta.tile.#d",
     "cp.async.bulk.tensor.&0d.shared::cta.global.mbarrier::complete_tx::bytes "
     "[$0], [$2, {$3..}], [$1]"},
    {"prefetch.tensormap.p#", "prefetch.tensormap [$0]"},
    {"fence.proxy.async", "fence.proxy.async"},
    {"fence.proxy.async.shared_cta", "fence.proxy.async.shared::cta"},
    {"fence.mbarrier_init.release.cluster",
     "fence.mbarrier_init.release.cluster"},
    {"mbarrier.(init|arrive)(.shared|)", "mbarrier.&0.b64 $*"},
    {"mbarrier.arrive.scope.cta.space.cta", "mbarrier.arrive.b64 $*"},
    {"mbarrier.arrive.expect.tx.scope.cta.space.cta",
     "mbarrier.arrive.expect_tx.b64 $*"},
    {"mbarrier.(try|test).wait.parity(.tl|).scope.cta.space.cta",
     "mbarrier.&0_wait.parity.b64 $*"},

    {"(ld|st)matrix.sync.aligned.m8n8.x#(.trans|).b16.p#",
     "&0matrix.sync.aligned.m8n8.x&1&2.b16 $*"},
    {"mma.m16n8k#.row.col.f32.f32",
     "mma.sync.aligned.m16n8k&0.row.col.f32.f16.f16.f32 $*"},
    {"mma.m16n8k#.row.col.(bf16|tf32)",
     "mma.sync.aligned.m16n8k&0.row.col.f32.&1.&1.f32 $*"},
    {"mma.m16n8k32.row.col.(s8|u8)",
     "mma.sync.aligned.m16n8k32.row.col.s32.&0.&0.s32 $*"},
    {"mma.m16n8k32.row.col.(s8.u8|u8.s8)",
     "mma.sync.aligned.m16n8k32.row.col.s32.&0.s32 $*"},
    {"mma.m16n8k32.row.col.f32.e4m3.e4m3.f32",
     "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 $*"},
    {"mma.sp.m16n8k32.row.col.f32.f32",
     "mma.sp.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32 $*"},
    {"mma.sp.m16n8k32.row.col.bf16",
     "mma.sp.sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32 $*"},
    {"mma.sp.ordered.metadata.m16n8k32.row.col.f32.f32",
     "mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32 "
     "$*"},
    {"mma.sp.ordered.metadata.m16n8k32.row.col.bf16",
     "mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32 "
     "$*"},
    {"wgmma.(fence|commit_group|wait_group).sync.aligned",
     "wgmma.&0.sync.aligned $*"},
    {"setmaxnreg.(inc|dec).sync.aligned.u32",
     "setmaxnreg.&0.sync.aligned.u32 $0"},
};

std::string expand(std::string_view ptx, const Match &found, uint32_t slots) {
  std::string text;
  auto addSlots = [&](uint32_t first, uint32_t end) {
    for (uint32_t slot = first; slot < end; ++slot)
      text += (slot == first ? "$" : ", $") + std::to_string(slot);
  };
  for (size_t i = 0; i < ptx.size(); ++i) {
    if (ptx[i] == '&') {
      text += found.texts[ptx[++i] - '0'];
    } else if (ptx.substr(i).starts_with("$*")) {
      addSlots(0, slots);
      ++i;
    } else if (ptx.substr(i).starts_with("$3..")) {
      addSlots(3, slots - 2);
      i += 3;
    } else {
      text += ptx[i];
    }
  }
  return text;
}

/// The PTX of a call, or nothing.
std::string translate(std::string_view callee, uint32_t slots) {
  constexpr std::string_view prefix = "llvm.nvvm.";
  if (callee == "llvm.trap")
    return "trap";
  if (callee.starts_with(prefix))
    for (const Intrinsic &intrinsic : intrinsics)
      if (Match found;
          match(intrinsic.pattern, callee.substr(prefix.size()), found))
        return expand(intrinsic.ptx, found, slots);
  return "";
}

bool findHandler(Statement &statement) {
  size_t operands = statement.operands.size();
  for (auto family : {getBasicInstructions(), getCopyInstructions(),
                      getTensorCoreInstructions()})
    for (const Instruction &instruction : family)
      if (Match found; operands >= instruction.minOperands &&
                       operands <= instruction.maxOperands &&
                       match(instruction.pattern, statement.opcode, found)) {
        statement.run = instruction.run;
        std::ranges::copy(found.choices, statement.choices.begin());
        return true;
      }
  return false;
}

/// Punctuation only groups operands, and their number tells the groups apart.
std::vector<std::string> splitWords(std::string_view text) {
  std::vector<std::string> words(1);
  for (char c : text) {
    bool separates = std::isspace(static_cast<unsigned char>(c)) ||
                     std::string_view(",|{}[]").find(c) != text.npos;
    if (!separates)
      words.back() += c;
    else if (!words.back().empty())
      words.emplace_back();
  }
  if (words.back().empty())
    words.pop_back();
  return words;
}

class Parser {
public:
  Parser(uint32_t slots, std::vector<Statement> &statements)
      : slots(slots), statements(statements) {
    registers["_"] = slots;
  }

  /// Returns the opcode of the statement that it could not decode, if any.
  std::string parse(std::string_view text) {
    while (!text.empty()) {
      size_t end = std::min(text.find(';'), text.size());
      std::vector<std::string> words = splitWords(text.substr(0, end));
      text.remove_prefix(std::min(end + 1, text.size()));
      if (!parseStatement(words))
        return statements.back().opcode;
    }
    for (const auto &[index, label] : branches) {
      if (!labels.contains(label))
        return "bra " + label;
      statements[index].target = labels[label];
    }
    return "";
  }

private:
  bool parseStatement(std::span<std::string> words) {
    for (; !words.empty() && words[0].ends_with(':'); words = words.subspan(1))
      labels[words[0].substr(0, words[0].size() - 1)] = statements.size();
    if (words.empty())
      return true;
    Statement &statement = statements.emplace_back();
    statement.opcode = words[0];
    if (words[0] == ".reg" && words.size() > 2 &&
        registers.size() + words.size() - 2 <= spareSlots) {
      statements.pop_back();
      for (const std::string &name : words.subspan(2))
        registers.emplace(name, slots + registers.size());
      return true;
    }
    if (words[0].starts_with('@') && words.size() > 1) {
      statement.isGuardInverted = words[0].starts_with("@!");
      if (!parseOperand(words[0].substr(1 + statement.isGuardInverted),
                        statement.guard))
        return false;
      words = words.subspan(1);
      statement.opcode = words[0];
    }
    if ((words[0] == "bra" || words[0] == "bra.uni") && words.size() == 2) {
      branches[statements.size() - 1] = words[1];
      return true;
    }
    for (const std::string &word : words.subspan(1)) {
      if (word.starts_with('%') && !registers.contains(word))
        statement.opcode += word;
      else if (!parseOperand(word, statement.operands.emplace_back()))
        return false;
    }
    return findHandler(statement);
  }

  bool parseOperand(const std::string &word, Operand &operand) const {
    operand = {};
    if (auto found = registers.find(word); found != registers.end()) {
      operand.slot = found->second;
      return true;
    }
    const char *rest = word.c_str();
    char *end = nullptr;
    if (word.starts_with('$')) {
      uint64_t slot = std::strtoull(rest + 1, &end, 10);
      if (end == rest + 1 || slot >= slots)
        return false;
      operand.slot = slot;
      rest = end;
    }
    operand.constant = std::strtoull(rest, &end, 0);
    return *end == 0;
  }

  uint32_t slots;
  std::vector<Statement> &statements;
  std::map<std::string, uint32_t> registers;
  std::map<std::string, size_t> labels;
  std::map<size_t, std::string> branches;
};

} // namespace

void Program::readDescriptions() {
  uint16_t line = 0;
  for (const Site &site : std::span(image.sites, image.siteCount)) {
    if (site.kind == Site::Name)
      names[site.parameter] = site.text;
    if (site.kind == Site::Line) {
      line =
          std::ranges::find(lines, std::string_view(site.text)) - lines.begin();
      if (line == 1 << lineBits)
        line = 0;
      else if (line == lines.size())
        lines.emplace_back(site.text);
    }
    siteLines.push_back(line);
  }
}

Program::Program(const Image &image)
    : image(image), statements(image.siteCount), names(image.parameterCount) {
  readDescriptions();
  for (uint32_t i = 0; i < image.siteCount && unknown.empty(); ++i) {
    const Site &site = image.sites[i];
    if (site.kind != Site::Call && site.kind != Site::Assembly)
      continue;
    auto [entry, isNew] = texts.try_emplace({site.text, site.size});
    if (isNew) {
      Parser parser(site.size, entry->second);
      if (site.kind == Site::Assembly)
        unknown = parser.parse(site.text);
      else if (std::string ptx = translate(site.text, site.size);
               ptx.empty() || !parser.parse(ptx).empty())
        unknown = *site.text ? site.text : "call";
    }
    statements[i] = entry->second;
  }
}

} // namespace kiln::emulator
