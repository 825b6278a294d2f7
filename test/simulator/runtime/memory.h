// Device and pinned memory: host memory, with a table of who owns what.
#pragma once

#include <bitset>
#include <memory>

#include "runtime/streams.h"

namespace sim {

constexpr int kPinned = -1;
constexpr int kBaseFormat = -1;

struct Access {
  Moment moment;
  std::string name;
  const char *begin, *end;
  bool writes, has_gaps;
};

// CANN promises no more alignment than this, so every address has exactly this much.
constexpr size_t kAddressAlignment = 64;

struct Block {
  char* data;
  size_t size;
  int device;  // or kPinned
  Stream home;
  int format = kBaseFormat;
  bool freed = false;
  bool is_unsafe = false;  // it may not be read until it has been written
  std::bitset<kStreams> recorded_streams{};
  std::vector<Access> accesses{};

  ~Block() { std::free(data - kAddressAlignment); }
  bool has_private_format() const { return format != kBaseFormat && format != 0 && format != 2; }
};

// The bytes that one piece of work reads or writes.
struct Span {
  std::shared_ptr<Block> block;
  char* data;
  size_t size;
  bool writes = false;
  bool has_gaps = false;
};

void* allocate(int device, size_t size);
void release(void* data);
// The live block that holds this address, or null.
std::shared_ptr<Block> find_block(const void* address);
// Its block is null for memory that is neither the device's nor pinned.
Span span_at(const void* address, size_t size, bool writes, bool has_gaps = false);
void record_stream(const void* address, Stream stream);
void mark_all_unsafe(int device);

struct Usage {
  int64_t live = 0, peak = 0;
};

constexpr int kAllDevices = kDevices;
// Of one device, kPinned or kAllDevices.
Usage usage(int device);
void reset_peak(int device);

}  // namespace sim
