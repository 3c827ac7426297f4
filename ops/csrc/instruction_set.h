// What each instruction set's source file gives to the module.
#pragma once
#include "attention_plan.h"
#include "signals.h"
#include "team.h"

struct InstructionSet {
  void (*execute)(const Op&, Worker&);
  i64 panel_outputs, tile_rows;
};

namespace avx512 { extern const InstructionSet instruction_set; }
namespace avx2 { extern const InstructionSet instruction_set; }
namespace neon { extern const InstructionSet instruction_set; }
namespace portable { extern const InstructionSet instruction_set; }
