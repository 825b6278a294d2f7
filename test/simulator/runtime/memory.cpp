#include "runtime/memory.h"

#include <cstring>
#include <map>

#include "runtime/hazards.h"
#include "runtime/ledger.h"

namespace sim {
namespace {

constexpr size_t kGranule = 512;
constexpr int kFreshByte = 0xCD;

auto& blocks = immortal<std::map<const void*, std::shared_ptr<Block>>>();
auto& usages = immortal<std::map<int, Usage>>();

size_t rounded(size_t size) { return (size + kGranule - 1) / kGranule * kGranule; }

void account(int device, int64_t change) {
  Usage& used = usages[device];
  used.live += change;
  used.peak = std::max(used.peak, used.live);
  if (device != kPinned && device != kAllDevices) account(kAllDevices, change);
}

}  // namespace

void* allocate(int device, size_t size) {
  use_device();
  if (size == 0) return nullptr;
  char* data = static_cast<char*>(std::aligned_alloc(kGranule, rounded(size + kAddressAlignment)));
  if (!data) throw std::runtime_error(text("NPU out of memory: tried to allocate ", size, " bytes"));
  data += kAddressAlignment;
  std::memset(data, kFreshByte, size);
  auto held = lock();
  std::shared_ptr<Block> block(new Block{data, size, device, current_stream(std::max(device, 0))});
  blocks[data] = block;
  account(device, rounded(size));
  note_allocation(*block);
  return data;
}

void release(void* data) {
  auto held = lock();
  auto entry = blocks.extract(data);
  if (!entry) return;
  Block& block = *entry.mapped();
  block.freed = true;
  account(block.device, -int64_t(rounded(block.size)));
  if (!in_bad_fork()) note_release(block);
}

std::shared_ptr<Block> find_block(const void* address) {
  auto held = lock();
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  auto& block = std::prev(after)->second;
  return address < block->data + block->size ? block : nullptr;
}

Span span_at(const void* address, size_t size, bool writes, bool has_gaps) {
  return {find_block(address), static_cast<char*>(const_cast<void*>(address)), size, writes, has_gaps};
}

void record_stream(const void* address, Stream stream) {
  auto held = lock();
  if (stream.is_external) throw std::runtime_error("record_stream does not support an external stream");
  count("streams", "recorded");
  if (auto block = find_block(address)) block->recorded_streams.set(stream.index);
}

void mark_all_unsafe(int device) {
  auto held = lock();
  for (auto& [data, block] : blocks) block->is_unsafe |= block->device == device;
}

Usage usage(int device) {
  auto held = lock();
  return usages[device];
}

void reset_peak(int device) {
  auto held = lock();
  usages[device].peak = usages[device].live;
}

}  // namespace sim
