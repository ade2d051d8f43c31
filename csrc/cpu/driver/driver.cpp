#include "cpu/driver/driver.h"

namespace tileconv::cpu {

bool Driver::run_before(const Epilogue& epilogue, const Operands& operands, Address packed,
                        Team team) const {
  if (!run(operands, packed, team)) return false;
  epilogue.apply(job_.views(operands).output, team);
  return true;
}

}  // namespace tileconv::cpu
