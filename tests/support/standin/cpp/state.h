// What the device poses as, which of its cards is current, and which have been used.
#pragma once

#include <ATen/ATen.h>
#include <unistd.h>

#include <mutex>

namespace standin {

using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Stream;
using Lock = std::lock_guard<std::recursive_mutex>;
constexpr int MOST_DEVICES = 8;
constexpr auto NO_FLOAT64 =
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.";

c10::DeviceType TYPE;
DispatchKey KEY;
int device_count;
bool has_float64;
void (*listener)(const char*) = nullptr;  // It is told of each host wait.
std::recursive_mutex mutex;
pid_t owner = 0;       // the process that first used the device
uint64_t touched = 0;  // one bit for each device on which CUDA would have made a context
thread_local DeviceIndex current = 0;
thread_local c10::StreamId streams[MOST_DEVICES] = {};

void report(const char* what) {
  if (listener) listener(what);
}
bool ours(const Tensor& t) { return t.defined() && t.device().type() == TYPE; }
Device resolved(std::optional<Device> d) { return Device(TYPE, d && d->has_index() ? d->index() : current); }
void touch(DeviceIndex index) {
  TORCH_CHECK(index < device_count, "invalid device ordinal");
  TORCH_CHECK(!owner || owner == getpid(), "Cannot re-initialize the device in forked subprocess.");
  owner = getpid();
  touched |= 1 << index;
}

}  // namespace standin
