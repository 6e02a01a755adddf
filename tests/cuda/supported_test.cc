#include "engine/backend/cuda/supported.h"

#include <gmock/gmock.h>

#include <memory>
#include <string>

#include "tests/support/weights.h"

namespace nibble::cuda {
namespace {

Program ProgramWith(int width, int head_dim, bool act_order_embedding) {
  const auto table = std::make_shared<test::RandomWeights>(8, 64, WeightFormat{4, 32}, 1);
  if (act_order_embedding) table->ShuffleInputs(2);
  Program program;
  program.value_widths = {64, width};
  program.ops.emplace_back(EmbedOp{table, 0});
  program.ops.emplace_back(AttentionOp{0, 0, 0, 0, {2, 1, head_dim}, 0});
  return program;
}

// Empty if the program is accepted.
std::string RefusalOf(const Program& program) {
  try {
    CheckSupported(program);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::kBadModel);
    return error.what();
  }
  return "";
}

TEST(SupportedTest, NamesTheRuleThatAProgramBreaks) {
  using testing::HasSubstr;
  EXPECT_EQ(RefusalOf(ProgramWith(72, 96, false)), "");
  EXPECT_THAT(RefusalOf(ProgramWith(76, 96, false)), HasSubstr("76 is not; use --device cpu"));
  EXPECT_THAT(RefusalOf(ProgramWith(72, 32, false)), HasSubstr("not 32; try --device cpu"));
  EXPECT_THAT(RefusalOf(ProgramWith(72, 96, true)), HasSubstr("act-order"));
}

}  // namespace
}  // namespace nibble::cuda
