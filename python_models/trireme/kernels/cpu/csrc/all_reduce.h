// The sum of all ranks' activations, for ranks on one machine.
#pragma once
#include "exchange.h"
#include "operands.h"

namespace trireme {
namespace {

// Takes x and a residual.
struct AllReduce {
  const Exchange* exchange;
  OPERANDS(exchange)

  void run(const Call& call) const {
    exchange->sum(call.inputs[0], call.inputs[1], call.output, call.rows * call.output_width);
  }
};

}  // namespace
}  // namespace trireme
