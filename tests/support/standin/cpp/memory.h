// The device's memory and pinned memory. Both are the host's.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <map>

#include "state.h"

namespace standin {

int64_t allocated = 0, peak = 0, capacity = 0;  // in bytes, for all devices together
int64_t pinned_in_cache = 0;                    // torch keeps the pinned memory that is freed.
std::map<const char*, size_t> pinned;
struct Block {
  void* data;
  size_t size;
};
struct Pinned : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    touch(touched ? std::countr_zero(touched) : current);  // Any context serves.
    void* data = c10::alloc_cpu(size + 1);
    Lock lock(mutex);
    pinned[(char*)data] = size + 1;
    return {data, data, &release, at::kCPU};
  }
  static void release(void* data) {
    Lock lock(mutex);
    pinned_in_cache += pinned.extract((char*)data).mapped();
    c10::free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_memory;

bool is_pinned(const void* data) {
  Lock lock(mutex);
  auto after = pinned.upper_bound((const char*)data);
  if (after == pinned.begin()) return false;
  auto [start, size] = *std::prev(after);
  return (const char*)data < start + size;
}

struct Memory : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    touch(current);
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + (int64_t)size <= capacity, "CUDA out of memory.");
    auto* block = new Block{c10::alloc_cpu(size), size};
    if (size) std::memset(block->data, 0xFF, size);  // NaN, so that a read of unwritten memory shows
    Lock lock(mutex);
    allocated += size;
    peak = std::max(peak, allocated);
    return {block->data, block, &release, Device(TYPE, current)};
  }
  static void release(void* context) {
    std::unique_ptr<Block> block((Block*)context);
    Lock lock(mutex);
    allocated -= block->size;
    c10::free_cpu(block->data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = allocated;
    stats.allocated_bytes[0].peak = peak;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { peak = allocated; }
} memory;

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  auto data = memory.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

void reshape(const Tensor& t, at::IntArrayRef size, at::IntArrayRef stride, int64_t offset) {
  t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  size_t needed = t.numel() ? at::detail::computeStorageNbytes(size, stride, t.itemsize(), offset) : 0;
  if (needed > t.storage().nbytes()) resize_storage(t.storage(), needed);
}

// The same bytes as a CPU tensor. It keeps the device's storage alive.
Tensor on_host(const Tensor& t) {
  if (!ours(t)) return t;
  TORCH_CHECK(!t.numel() || t.storage().nbytes(), "illegal memory access: the tensor's storage has been freed");
  c10::DataPtr data(
      t.storage().mutable_data(), new c10::Storage(t.storage()), [](void* held) { delete (c10::Storage*)held; },
      at::kCPU);
  c10::Storage storage({}, t.storage().nbytes(), std::move(data), c10::GetAllocator(at::kCPU), true);
  Tensor host =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(DispatchKey::CPU), t.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  host._set_conj(t.is_conj());
  host._set_neg(t.is_neg());
  return host;
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pin) {
  auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK_TYPE(has_float64 || (type != at::kDouble && type != at::kComplexDouble), NO_FLOAT64);
  c10::DeviceGuard guard(resolved(device));
  return at::detail::empty_strided_generic(size, stride, &memory, c10::DispatchKeySet(KEY), type);
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
             std::optional<Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  auto like = at::detail::empty_meta(size, at::kByte, format);
  return empty_strided(size, like.strides(), dtype, layout, device, pin);
}

const Tensor& resize_(const Tensor& t, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (t.sizes() != size || format)
    reshape(t, size, at::detail::empty_meta(size, at::kByte, format).strides(), t.storage_offset());
  return t;
}

Tensor& set_storage(Tensor& t, at::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == t.device(), "Attempted to set the storage of a tensor to one on another device");
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  reshape(t, size, stride.empty() ? at::detail::empty_meta(size, at::kByte).strides() : stride, offset);
  return t;
}

}  // namespace standin
