// What the JPEG decoder and encoder share.
#pragma once

#include <cstdio>

#include <jpeglib.h>

#include "dvpp.h"

namespace dvpp {

inline void require_byte_string(const cann::Tensor& tensor, const char* parameter) {
  require(tensor.shape.size() == 1 && tensor.dtype == ACL_UINT8 && tensor.format == ACL_FORMAT_ND, parameter,
          " must be 1-D uint8, tagged ND");
}

// Unwinds through libjpeg, whose frames hold nothing to release.
[[noreturn]] inline void throw_libjpeg_message(j_common_ptr codec) {
  char message[JMSG_LENGTH_MAX];
  codec->err->format_message(codec, message);
  throw cann::Refusal{cann::kRuntimeFailure, message};
}

template <class State>
struct Codec : State {
  jpeg_error_mgr errors;

  Codec() : State{} {
    this->err = jpeg_std_error(&errors);
    errors.error_exit = throw_libjpeg_message;
  }
  Codec(const Codec&) = delete;
  ~Codec() { jpeg_destroy(reinterpret_cast<j_common_ptr>(static_cast<State*>(this))); }
};

}  // namespace dvpp
