// What torch asks of an accelerator outside its kernels.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "memory.h"
#include "random.h"

namespace standin {

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return touched >> index & 1; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void setCurrentDevice(DeviceIndex index) const override { current = index; }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return std::exchange(current, index); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return exchangeDevice(index); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return generators.at(index < 0 ? current : index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Random>(index); }
};

struct CudaHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
};
struct MpsHooks : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
};

struct OwnHooks : Hooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

// torch made its stub while it was imported, and has no way to replace it. Both are only a vtable pointer.
template <class New, class Stub>
void replace(const Stub& stub) {
  static_assert(sizeof(New) == sizeof(Stub));
  new (const_cast<Stub*>(&stub)) New;
}

}  // namespace standin
