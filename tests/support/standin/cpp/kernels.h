// Runs the CPU's kernels on aliases of the device's tensors, and refuses to mix devices.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "copies.h"
#include "random.h"

namespace standin {

template <class F>
IValue map_tensors(const IValue& value, const F& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

struct Aliases : std::vector<std::pair<Tensor, Tensor>> {
  Tensor to_host(const Tensor& t) {
    for (auto& [original, host] : *this)
      if (original.is_same(t)) return host;
    return emplace_back(t, on_host(t)).second;
  }
  Tensor to_device(const Tensor& t, Device device) {
    for (auto& [original, host] : *this)
      if (host.is_same(t)) return original;
    auto result = empty_strided(t.sizes(), t.strides(), t.scalar_type(), {}, device, {});
    on_host(result).copy_(t);
    return result;
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  bool waits = !indexes && (op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output));
  std::optional<Device> device;
  Aliases aliases;
  auto* values = &*(stack->end() - schema.arguments().size());
  for (const auto& argument : schema.arguments()) {
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = indexes && argument.name() == "indices";
    if (values->isDevice()) {
      device = resolved(values->toDevice());
      *values = Device(at::kCPU);
    }
    *values = map_tensors(*values, [&](const Tensor& t) {
      waits |= is_index && (t.scalar_type() == at::kBool || !ours(t));
      bool fits = ours(t) ? t.device() == device.value_or(t.device()) : is_index || (!t.dim() && !is_written);
      TORCH_CHECK(fits, "Expected all tensors to be on the same device, but `", argument.name(), "` of ", name,
                  " is on ", t.device());
      if (ours(t)) device = t.device();
      return ours(t) ? aliases.to_host(t) : t;
    });
    if (argument.name() == "generator") {
      auto generator = values->isNone() ? generators[resolved(device).index()] : values->toGenerator();
      TORCH_CHECK(generator.device().type() == TYPE, "Expected a '", TYPE,
                  "' device type for generator but found 'cpu'");
      *values = generator.get<Random>()->host;
    }
    values++;
  }
  if (waits) wait(name == "aten::_local_scalar_dense" ? "item" : name.c_str(), device);
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  for (auto& [original, host] : aliases) {  // The kernel may have resized an output.
    if (host.sizes() == original.sizes() && host.strides() == original.strides() &&
        host.storage().data() == original.storage().data())
      continue;
    bool has_moved = host.storage().data() != original.storage().data();
    reshape(original, host.sizes(), host.strides(), host.storage_offset());
    if (has_moved) on_host(original).copy_(host);
  }
  for (auto value = stack->end() - schema.returns().size(); value != stack->end(); value++)
    *value = map_tensors(*value, [&](const Tensor& t) { return aliases.to_device(t, resolved(device)); });
}

}  // namespace standin
