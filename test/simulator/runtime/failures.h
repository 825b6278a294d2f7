// The two ways in which a device stops working, until it is restarted.
//
// A fault in a task stops every stream of its device, and every later wait reports it. An error in
// torch_npu's task queue is raised once; after it torch's operations and event records are dropped in silence.
#pragma once

#include <string>

namespace sim {

void stop_device(int device, const std::string& message);
bool is_stopped(int device);
void throw_if_stopped(int device);

void fail_task_queue(int device, const std::string& message);
// Handing a task to a stopped device is such an error.
bool task_queue_drops(int device);
void throw_new_task_queue_error(int device);

// torch_npu's `stop_device`, after which every call raises.
void force_stop(int device);
void throw_if_forced_to_stop(int device);
void restart_device(int device);

// Makes a violation of each failure that no call has raised.
void report_unnoticed_failures();
void forget_failures();

}  // namespace sim
