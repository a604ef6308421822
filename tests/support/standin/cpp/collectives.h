// Collectives. The group has gloo for this device only, so torch itself refuses a host tensor, as with NCCL.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "kernels.h"

namespace standin {

struct Done : c10d::Work {
  c10::intrusive_ptr<c10::ivalue::Future> future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  explicit Done(const std::vector<Tensor>& results) {
    future->markCompleted(results);
    finish();
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
  std::vector<Tensor> result() override { return future->value().toTensorVector(); }
};

void communicate(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Aliases aliases;
  std::vector<Tensor> results;
  auto* values = &*(stack->end() - op.schema().arguments().size());
  for (const auto& argument : op.schema().arguments()) {
    *values = map_tensors(*values, [&](const Tensor& t) {
      TORCH_CHECK_VALUE(ours(t), "Tensors must be CUDA and dense");
      TORCH_CHECK_VALUE(t.is_contiguous(t.suggest_memory_format()), "Tensors must be contiguous");
      TORCH_CHECK_TYPE(t.scalar_type() != at::kShort, "Input tensor data type is not supported for NCCL process group");
      if (&argument == &op.schema().arguments()[0]) results.push_back(t);
      return aliases.to_host(t);
    });
    if (argument.name() == "process_group") {
      auto group = values->toCustomClass<c10d::ProcessGroup>();
      auto twin = c10::make_intrusive<c10d::ProcessGroup>(group->getRank(), group->getSize());
      twin->setBackend(at::kCPU, c10d::ProcessGroup::GLOO, group->getBackend(TYPE));
      *values = twin;
    }
    values++;
  }
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  if (auto work = stack->back().toCustomClass<c10d::Work>()) work->wait();
  if (op.schema().name() == "c10d::barrier") wait("barrier", {});
  stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<Done>(results));
  if (op.schema().returns().size() == 2)
    stack->end()[-2] =
        map_tensors(stack->end()[-2], [&](const Tensor& t) { return aliases.to_device(t, resolved({})); });
}

struct DdpTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return 0; }
};

}  // namespace standin
