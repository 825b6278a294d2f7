// Finds uses of memory that only luck would keep in order on hardware.
#pragma once

#include "runtime/memory.h"

namespace sim {

void note_allocation(Block& block);
void note_access(const Span& span, Moment moment, const std::string& name);
void note_release(Block& block);

// The host's writes cannot be seen, so an upload's source is hashed now and again once it is known done.
// torch keeps pinned memory for a copy only if the copied tensor owns it.
void watch_upload(const Span& source, Moment moment, bool tensor_owns_block);
void check_finished_uploads();

}  // namespace sim
