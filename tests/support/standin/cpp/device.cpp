// Registers the device with torch, and holds the functions that Python calls. It alone includes the headers.
#include <ATen/NativeFunctions.h>

#include "collectives.h"
#include "hooks.h"
#include "streams.h"

using namespace standin;

static torch::Library& library(const char* space) {
  return *new torch::Library(torch::Library::IMPL, space, KEY, __FILE__, __LINE__);
}

TORCH_LIBRARY(standin, m) {
  m.def("generator", [](int64_t index) { return generators.at(index); });
  m.def("resize_storage(Tensor t, int size) -> ()",
        [](const Tensor& t, int64_t size) { resize_storage(t.storage(), size); });
}

extern "C" {
void listen_with(void (*function)(const char*)) { listener = function; }
int touched_devices() { return touched; }
int64_t pinned_bytes() {
  Lock lock(mutex);
  int64_t total = pinned_in_cache;
  for (auto [start, size] : pinned) total += size;
  return total;
}
int pin(const char* start, size_t size, int /* flags */) {
  touch(current);
  Lock lock(mutex);
  return !pinned.emplace(start, size).second;
}
int unpin(const char* start) {
  touch(current);
  Lock lock(mutex);
  return !pinned.erase(start);
}
void empty_pinned_cache() { pinned_in_cache = 0; }
int64_t get_capacity() { return capacity; }
void set_capacity(int64_t bytes) { capacity = bytes; }
bool was_seeded_since_last_asked(int index) {
  return std::exchange(generators.at(index).get<Random>()->is_newly_seeded, false);
}
void install(const char* name, int devices, bool float64) {
  std::string kind = name;
  TYPE = kind == "cuda" ? at::kCUDA : kind == "mps" ? at::kMPS : at::kPrivateUse1;
  KEY = c10::computeDispatchKey({}, {}, Device(TYPE));
  device_count = std::min(devices, MOST_DEVICES);
  has_float64 = float64;
  if (kind == "cuda")
    replace<CudaHooks>(at::detail::getCUDAHooks());
  else if (kind == "mps")
    replace<MpsHooks>(at::detail::getMPSHooks());
  else
    at::RegisterPrivateUse1HooksInterface(new OwnHooks);
  c10::SetAllocator(TYPE, &memory);
  c10::impl::registerDeviceGuard(TYPE, new Guard);
  for (int index = 0; index < device_count; index++) generators.push_back(at::make_generator<Random>(index));

  auto boxed = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  library("_").fallback(boxed());
  auto& m = library("aten");
  m.impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("resize_", resize_)
      .impl("copy_", copy_);
  m.impl("as_strided", at::native::as_strided_tensorimpl)
      .impl("view", at::native::view)
      .impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias).impl("is_set_to", at::native::is_set_to);
  m.impl("view_as_real", at::native::view_as_real).impl("view_as_complex", at::native::view_as_complex);
  m.impl("set_.source_Storage_storage_offset", set_storage).impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", at::native::set_).impl("record_stream", [](Tensor&, Stream) {});
  m.impl("native_dropout",
         at::native::native_dropout_cpu);  // It has no generator to swap, but is written in plain ops.
  for (auto* op : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    m.impl(op, boxed());

  c10d::TimerRegistry()->Register(TYPE, [](Device) { return std::make_unique<DdpTimer>(); });
  auto& collectives = library("c10d");
  for (const auto& op : c10::Dispatcher::singleton().getAllOpNames())
    if (op.name.starts_with("c10d::") && op.name != "c10d::monitored_barrier_" && op.name != "c10d::check_for_nan")
      collectives.impl(op.name.c_str(), torch::CppFunction::makeFromBoxedFunction<&communicate>());
}
}
