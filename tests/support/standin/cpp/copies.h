// Copies. A non-blocking one with pinned memory runs as late as CUDA may run it.
#pragma once

#include <algorithm>

#include "memory.h"

namespace standin {

struct Copy {
  Tensor to, from;
  Tensor sent;  // Only an upload has it: what its source held when it was queued.
  Stream stream;
  int64_t number;
};
std::vector<Copy> in_flight;
int64_t copies = 0;
// Work on `stream` up to that copy now comes before the default stream's next kernel.
void order(Stream stream, int64_t number) {
  Lock lock(mutex);
  for (auto& c : in_flight)
    if (stream.id() && c.stream == stream && c.number <= number) {
      c.from = c.from.clone();
      c.stream = Stream(Stream::DEFAULT, stream.device());
    }
}

// A side stream is taken to have waited for its own device's default stream, and for no other.
void arrive(Stream stream, int64_t number = INT64_MAX, bool of_all_streams = false) {
  c10::InferenceMode anything_may_be_written;
  std::vector<Copy> due;
  {
    Lock lock(mutex);
    std::erase_if(in_flight, [&](auto& c) {
      bool is_before = c.stream.device() == stream.device() && (of_all_streams || c.stream == stream || !c.stream.id());
      if (!is_before || c.number > number) return false;
      due.push_back(c);
      return true;
    });
    for (auto& c : due)
      if (!c.sent.defined()) c.to.copy_(c.from);
  }
  for (auto& c : due)
    if (c.sent.defined() && !at::allclose(c.from, c.sent, 0, 0, true))
      report("race: pinned memory changed while it was being sent");
}

// A copy on a side stream takes a while, so that a thread which waits for it does not bring it forward.
void linger(Stream stream) {
  auto is_running = [&] {
    Lock lock(mutex);
    return std::ranges::any_of(in_flight, [&](auto& c) { return c.stream == stream; });
  };
  for (int ms = 0; stream.id() && ms < 30 && is_running(); ms++) usleep(1000);
}

Stream stream_on(Device d) { return Stream(Stream::UNSAFE, resolved(d), streams[resolved(d).index()]); }
void wait(const char* why, std::optional<Device> device) {
  report(why);
  arrive(stream_on(resolved(device)));
}
Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  TORCH_CHECK_TYPE(has_float64 || to.scalar_type() != at::kDouble, NO_FLOAT64);  // pytorch/pytorch#197715
  if (!to.numel()) return to;
  if (ours(to) == ours(from)) {
    on_host(to).copy_(on_host(from));
    return to;
  }
  auto stream = stream_on((ours(to) ? to : from).device());
  bool is_late = non_blocking && is_pinned((ours(to) ? from : to).storage().data());
  if (!is_late && (!non_blocking || !ours(to)))
    wait(ours(to) ? "blocking copy to the device" : "copy to the host", stream.device());
  if (is_late && !ours(to)) {
    Lock lock(mutex);
    in_flight.push_back({to.tensor_data(), stream.id() ? on_host(from) : on_host(from).clone(), {}, stream, ++copies});
    to.fill_(to.is_floating_point() ? at::Scalar(NAN) : at::Scalar(99));
    return to;
  }
  Lock lock(mutex);
  for (auto& c : in_flight)
    if (is_late && !c.sent.defined() && c.to.is_alias_of(from)) {
      arrive(c.stream, c.number);
      break;
    }
  if (is_late) in_flight.push_back({{}, from.tensor_data(), from.clone(), stream, ++copies});
  on_host(to).copy_(on_host(from));
  return to;
}

}  // namespace standin
