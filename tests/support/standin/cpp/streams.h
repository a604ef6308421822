// The current device, streams and events.
#pragma once

#include <chrono>

#include "copies.h"

namespace standin {

struct Mark {
  Stream stream;
  int64_t copies;
  std::chrono::steady_clock::time_point time;
};
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return TYPE; }
  Device getDevice() const override { return Device(TYPE, current); }
  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < device_count, "invalid device ordinal");
    uncheckedSetDevice(d);
  }
  void uncheckedSetDevice(Device d) const noexcept override { current = resolved(d).index(); }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Stream getStream(Device d) const override { return stream_on(d); }
  Stream getDefaultStream(Device d) const override { return Stream(Stream::DEFAULT, resolved(d)); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream getNewStream(Device d, int) const override {
    static std::atomic<c10::StreamId> last = 0;
    touch(resolved(d).index());
    return Stream(Stream::UNSAFE, resolved(d), ++last);
  }
  Stream exchangeStream(Stream s) const override {
    auto old = getStream(s.device());
    streams[s.device_index()] = s.id();
    return old;
  }
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    touch(s.device_index());
    delete (Mark*)*event;
    *event = new Mark{s, copies, std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete (Mark*)event; }
  void block(void* event, const Stream& s) const override {
    if (auto* m = (Mark*)event; m && !s.id()) order(m->stream, m->copies);
  }
  bool queryEvent(void* event) const override {
    if (auto* m = (Mark*)event) arrive(m->stream, m->copies);
    return true;
  }
  bool queryStream(const Stream& s) const override {
    arrive(s);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    report("event");
    if (event) linger(((Mark*)event)->stream);
    queryEvent(event);
  }
  void synchronizeStream(const Stream& s) const override {
    report("synchronize");
    arrive(s);
  }
  void synchronizeDevice(DeviceIndex index) const override {
    auto stream = stream_on(Device(TYPE, index));
    touch(stream.device_index());
    report("synchronize");
    arrive(stream, INT64_MAX, true);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(((Mark*)end)->time - ((Mark*)start)->time).count();
  }
};

}  // namespace standin
