#include "runtime/hazards.h"

#include <string_view>

#include "runtime/ledger.h"

namespace sim {
namespace {

// Keeps the checks cheap on a buffer that lives long with no host wait.
constexpr size_t kRememberedAccesses = 2048;

struct Upload {
  const Block* block;
  std::string_view bytes;
  size_t hash;
  Moment moment;
  bool tensor_owns_block;
};

auto& uploads = immortal<std::vector<Upload>>();
// The last tick at which each stream used memory that is now free for it to hand out again.
Clock last_use_of_freed{};

size_t hash_of(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

bool conflict(const Access& a, const Access& b) {
  // Two strided views may interleave without sharing a byte.
  return (a.writes || b.writes) && a.begin < b.end && b.begin < a.end && !(a.has_gaps && b.has_gaps);
}

bool supersedes(const Access& later, const Access& earlier) {
  bool same_stream = later.moment.stream == earlier.moment.stream;
  bool covers = later.begin <= earlier.begin && earlier.end <= later.end && later.has_gaps <= earlier.has_gaps;
  // A write from another stream leaves the entry, which the check at release still needs.
  return same_stream && covers && later.writes >= earlier.writes;
}

void check_unchanged(const Upload& upload) {
  if (hash_of(upload.bytes) != upload.hash)
    violation(text("pinned memory changed: the host wrote to it before waiting for the upload on ",
                   upload.moment.stream.name()));
}

// The caching allocator holds a freed block until each recorded stream has done the work that it had then.
bool is_held_past(const Block& block, Moment moment) {
  if (block.recorded_streams[moment.stream.index]) return true;
  for (int index = 0; index < kStreams; index++)
    if (block.recorded_streams[index] && stream_is_after(Stream{index}, moment)) return true;
  return false;
}

void release_pinned(const Block& block) {
  std::erase_if(uploads, [&](const Upload& upload) {
    if (upload.block != &block) return false;
    check_unchanged(upload);
    if (!upload.tensor_owns_block)
      violation(text("freed early: pinned memory that is being uploaded on ", upload.moment.stream.name(),
                     " through an alias"));
    return true;
  });
}

}  // namespace

void note_allocation(Block& block) {
  Moment moment{block.home, last_use_of_freed[block.home.index]};
  if (block.device != kPinned && !host_is_after(moment))
    block.accesses.push_back({moment, "the memory's previous owner", block.data, block.data + block.size, true, false});
}

void note_access(const Span& span, Moment moment, const std::string& name) {
  if (!span.block || span.block->device == kPinned) return;
  Access access{moment, name, span.data, span.data + span.size, span.writes, span.has_gaps};
  auto& accesses = span.block->accesses;
  std::erase_if(accesses, [&](const Access& old) { return host_is_after(old.moment) || supersedes(access, old); });
  for (const Access& earlier : accesses)
    if (conflict(access, earlier) && !stream_is_after(moment.stream, earlier.moment))
      violation(text("unordered: ", name, " on ", moment.stream.name(), access.writes ? " writes" : " reads",
                     " memory that ", earlier.name, " on ", earlier.moment.stream.name(), " may still be ",
                     earlier.writes ? "writing" : "reading"));
  if (accesses.size() == kRememberedAccesses) accesses.erase(accesses.begin());
  accesses.push_back(std::move(access));
}

void note_release(Block& block) {
  if (block.device == kPinned) return release_pinned(block);
  uint64_t& last_use = last_use_of_freed[block.home.index];
  for (const Access& access : block.accesses) {
    Stream user = access.moment.stream;
    if (host_is_after(access.moment)) continue;
    if (user == block.home) {
      last_use = std::max(last_use, access.moment.tick);
    } else if (is_held_past(block, access.moment)) {
      continue;
    } else if (stream_is_after(block.home, access.moment)) {
      last_use = latest(block.home).tick;
    } else {
      violation(text("freed early: a tensor allocated on ", block.home.name(), " may still be in use by ",
                     access.name, " on ", user.name(), "; call record_stream"));
    }
  }
}

void watch_upload(const Span& source, Moment moment, bool tensor_owns_block) {
  auto held = lock();
  std::string_view bytes(source.data, source.size);
  if (!host_is_after(moment))
    uploads.push_back({source.block.get(), bytes, hash_of(bytes), moment, tensor_owns_block});
}

void check_finished_uploads() {
  std::erase_if(uploads, [](const Upload& upload) {
    if (!host_is_after(upload.moment)) return false;
    check_unchanged(upload);
    return true;
  });
}

}  // namespace sim
