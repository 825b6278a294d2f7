// Borrows H.264 and H.265 from the Python process that loaded this library, so that it builds without FFmpeg.
#include <dlfcn.h>

#include <atomic>
#include <utility>

#include "channel.h"

namespace vdec {
namespace {

using Codec = void (*)(uint64_t decoder, uint32_t type, int matrix, uint64_t ticket, const char* data, size_t size);
std::atomic<Codec> codec;
thread_local std::vector<Decoded> results;

template <class Function>
Function* python(const char* name) {
  void* symbol = dlsym(RTLD_DEFAULT, name);
  require(symbol, kUnsupported, "the simulated decoder works only in a Python process");
  return reinterpret_cast<Function*>(symbol);
}

void load_codec() {
  int state = python<int()>("PyGILState_Ensure")();
  python<int(const char*, void*)>("PyRun_SimpleStringFlags")("__import__('npu_simulator.video')", nullptr);
  python<void(int)>("PyGILState_Release")(state);
  require(codec.load(), kUnsupported, "npu_simulator.video cannot be imported");
}

}  // namespace

std::vector<Decoded> run_codec(uint64_t decoder, uint32_t type, int matrix, uint64_t ticket,
                               const std::string* packet) {
  if (!codec) load_codec();
  codec.load()(decoder, type, matrix, ticket, packet ? packet->data() : nullptr, packet ? packet->size() : 0);
  return std::exchange(results, {});
}

extern "C" void sim_vdec_set_codec(Codec function) { codec = function; }

extern "C" void sim_vdec_decoded(uint64_t ticket, uint32_t flag, uint32_t width, uint32_t height,
                                 const char* pixels) {
  results.push_back({ticket, flag, width, height, std::string(pixels, 9ul * width * height / 2)});
}

}  // namespace vdec
