// A random generator of its own for each card.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "state.h"

namespace standin {

struct Random : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();
  explicit Random(DeviceIndex index) : GeneratorImpl(Device(TYPE, index), c10::DispatchKeySet(KEY)) {}
  bool is_newly_seeded = true;  // Like CUDA's, it tells the next RNN to start its dropout afresh.
  void set_current_seed(uint64_t seed) override {
    is_newly_seeded = true;
    host.set_current_seed(seed);
  }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  // One byte longer, so that a state of the host does not fit the device, nor the other way round.
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == host.get_state().numel() + 1, "RNG state is wrong size");
    is_newly_seeded = true;
    host.set_state(at::from_blob(const_cast<void*>(state.data()), {state.numel() - 1}, at::kByte));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return at::constant_pad_nd(host.get_state(), {0, 1}).getIntrusivePtr();
  }
  Random* clone_impl() const override {
    auto* copy = new Random(device().index());
    copy->host = host.clone();
    return copy;
  }
};

auto& generators = *new std::vector<at::Generator>;

}  // namespace standin
