#include <cstring>
#include <map>
#include <thread>

#include "cann/operator.h"
#include "runtime/failures.h"
#include "runtime/host_queue.h"
#include "runtime/ledger.h"

namespace cann {
namespace {

struct Executor {
  std::string name;
  std::thread::id thread;
  Call call;
  Work work;
};

auto& executors = sim::immortal<std::map<const void*, Executor>>();

template <class Body>
int32_t counting_rejections(const std::string& name, Body body) {
  int32_t status = entry_point(name, body);
  if (status != kSuccess) sim::count("rejections", name);
  return status;
}

void fail_if_injected(const std::string& name, sim::Phase phase) {
  if (auto failure = sim::injected_failure(name, phase)) throw Refusal{failure->status, failure->message};
}

void require_separate_outputs(const Call& call) {
  for (const sim::Span& written : call.spans)
    for (const sim::Span& other : call.spans) {
      if (!written.writes || &written == &other) continue;
      bool apart = written.data + written.size <= other.data || other.data + other.size <= written.data;
      require(apart || (call.allows_in_place && written.data == other.data), "an output overlaps another argument");
    }
}

Executor consume(const aclOpExecutor* handle) {
  auto entry = executors.extract(handle);
  require(!entry.empty(), "the executor is unknown or has already been launched");
  sim::count("leaked", "executors", -1);
  return std::move(entry.mapped());
}

void require_still_valid(const Executor& executor, const std::string& name, sim::Stream stream) {
  require(executor.name == name, "the executor was planned for ", executor.name);
  require(executor.call.allows_another_thread || executor.thread == std::this_thread::get_id(),
          "the two phases ran on different threads");
  require(stream.device() == sim::current_device(), "the stream is on npu:", stream.device(),
          " but the current device is npu:", sim::current_device());
  for (const auto& descriptor : executor.call.descriptors)
    require(!descriptor->destroyed, "a descriptor was destroyed between the phases");
  for (const sim::Span& span : executor.call.spans) {
    require(!span.block->freed, "a tensor was freed between the phases");
    require(span.block->device == stream.device(), "a tensor is on another device than the stream");
  }
}

// Adds what the device does around an operator's arithmetic: using the workspace, and naming a fault.
Work on_device(const std::string& name, Work work, void* workspace, size_t workspace_size) {
  return [=, failure = sim::injected_failure(name, sim::kOnDevice)] {
    if (failure) throw std::runtime_error(sim::text(name, ": ", failure->message, " (status ", failure->status, ")"));
    if (workspace_size) std::memset(workspace, 0xAB, workspace_size);
    try {
      work();
    } catch (const Refusal& refusal) {
      throw std::runtime_error(name + ": " + refusal.reason);
    }
  };
}

}  // namespace

void require_context() {
  if (sim::in_bad_fork()) sim::use_device();
  if (!sim::thread_is_bound()) throw Refusal{kRuntimeFailure, "this thread has not set a device"};
}

int32_t plan(const std::string& name, uint64_t* workspace_size, aclOpExecutor** executor,
             const std::function<Work(Call&)>& planner) {
  return counting_rejections(name, [&] {
    require_context();
    if (!workspace_size || !executor) throw Refusal{kNullArgument, "workspaceSize or executor is null"};
    fail_if_injected(name, sim::kPlanning);
    Call call;
    Work work = planner(call);
    require_separate_outputs(call);
    *workspace_size = call.workspace_size;
    *executor = static_cast<aclOpExecutor*>(new_handle());
    executors[*executor] = {name, std::this_thread::get_id(), std::move(call), std::move(work)};
    sim::count("leaked", "executors");
  });
}

int32_t launch(const std::string& name, void* workspace, uint64_t workspace_size, aclOpExecutor* handle,
               aclrtStream raw_stream) {
  return counting_rejections(name, [&] {
    Executor executor = consume(handle);
    Call& call = executor.call;
    require_context();
    fail_if_injected(name, sim::kLaunching);
    auto stream = sim::stream_from_raw(raw_stream);
    require(stream.has_value(), "the stream is not a value of npu_stream");
    sim::throw_if_stopped(stream->device());
    require_still_valid(executor, name, *stream);
    require(workspace_size >= call.workspace_size, "the workspace must hold ", call.workspace_size, " bytes");
    if (workspace_size) call.spans.push_back(device_span(workspace, workspace_size, true, "workspace"));
    require_separate_outputs(call);

    sim::check_host_queue_is_drained(*stream, name);
    sim::count("launches", name);
    sim::count("stream_launches", sim::text(stream->device(), ':', stream->id()));
    sim::launch(*stream, name, call.spans, on_device(name, executor.work, workspace, workspace_size), call.deliver);
  });
}

}  // namespace cann
