// Copies to, from and within the device.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <cstring>

#include "backend/backend.h"
#include "runtime/failures.h"
#include "runtime/hazards.h"
#include "runtime/host_queue.h"
#include "runtime/ledger.h"

namespace backend {
namespace {

sim::Span span_of(const at::Tensor& tensor, bool writes) {
  size_t extent = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return sim::span_at(tensor.const_data_ptr(), extent, writes, extent > tensor.nbytes());
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto options = at::TensorOptions().dtype(tensor.dtype());
  at::Tensor alias = at::from_blob(span_of(tensor, false).data, tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

sim::Stream stream_of(const at::Tensor& tensor) { return sim::current_stream(tensor.device().index()); }

bool same_bytes_suffice(const at::Tensor& from, const at::Tensor& to) {
  bool same_layout = (from.is_contiguous() && to.is_contiguous()) ||
                     (from.strides() == to.strides() && from.is_non_overlapping_and_dense());
  return same_layout && from.sizes() == to.sizes() && from.dtype() == to.dtype() &&
         from.is_conj() == to.is_conj() && from.is_neg() == to.is_neg();
}

sim::Moment copy_inline(const at::Tensor& from, const at::Tensor& to, const std::string& name) {
  sim::Stream stream = stream_of(from.is_cpu() ? to : from);
  sim::note_host_queued(stream);
  sim::Moment moment = sim::launch_inline(stream, name, {span_of(from, false), span_of(to, true)});
  // A CPU kernel still gets its inputs, since it would trip over arbitrary indices.
  if ((running_fallback && to.is_cpu()) || !sim::task_queue_drops(stream.device())) on_host(to).copy_(on_host(from));
  return moment;
}

void upload(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  sim::Span source = span_of(from, false), target = span_of(to, true);
  bool pinned = source.block != nullptr;
  sim::count_transfer("uploads", to.nbytes(), pinned);
  if (!pinned || !non_blocking) {
    copy_inline(from, to, "an upload");
    sim::synchronize(stream_of(to), "copy");
  } else if (same_bytes_suffice(from, to) && !sim::task_queue_drops(to.device().index())) {
    sim::note_host_queued(stream_of(to));
    auto copy = [=] { std::memcpy(target.data, source.data, source.size); };
    sim::Moment moment = sim::launch(stream_of(to), "an upload", {source, target}, copy);
    sim::watch_upload(source, moment, from.storage().data_ptr().get_deleter() == sim::release);
  } else {
    // Rearranging on the host reads the source before the call returns, so there is nothing to watch.
    copy_inline(from, to, "an upload");
  }
}

void download(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  sim::Span source = span_of(from, false), target = span_of(to, true);
  bool pinned = target.block != nullptr;
  sim::count_transfer("downloads", from.nbytes(), pinned);
  if (pinned && non_blocking && same_bytes_suffice(from, to) && !sim::task_queue_drops(from.device().index())) {
    auto in_transit = std::make_shared<std::string>();
    sim::note_host_queued(stream_of(from));
    sim::launch(
        stream_of(from), "a download", {source}, [=] { in_transit->assign(source.data, source.size); },
        [=] { in_transit->copy(target.data, target.size); });
  } else {
    copy_inline(from, to, "a download");
    sim::synchronize(stream_of(from), "copy");
  }
}

void copy_on_device(const at::Tensor& from, const at::Tensor& to) {
  sim::count_transfer("device_copies", to.nbytes(), false);
  // Between devices, torch orders the copy against the current streams of both.
  bool between_devices = from.device() != to.device();
  if (between_devices) sim::wait_event(stream_of(from), sim::record_event(stream_of(to)));
  copy_inline(from, to, "a copy");
  if (between_devices) sim::wait_event(stream_of(to), sim::record_event(stream_of(from)));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  sim::use_device();
  if (to.numel() == 0) return to;
  if (running_fallback) copy_inline(from, to, *running_fallback);
  else if (from.is_cpu()) upload(from, to, non_blocking);
  else if (to.is_cpu()) download(from, to, non_blocking);
  else copy_on_device(from, to);
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  return copy_from(from, to, false);
}

at::Scalar read_scalar(const at::Tensor& self) {
  sim::launch_inline(stream_of(self), "item()", {span_of(self, false)});
  sim::count_transfer("downloads", self.itemsize(), false);
  sim::synchronize(stream_of(self), "item");
  return on_host(self).item();
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("_local_scalar_dense", read_scalar);
}

// The copy resolves these lazy flags itself; torch's own handling would clone, and so copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

}  // namespace
}  // namespace backend
