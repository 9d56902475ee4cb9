#pragma once

#include "tests/fuzz/fuzzer.h"
#include "tests/support/scripted_network.h"

namespace ark::fuzz {

// A frame as one part: its header and meta. The data would only waste mutations, so it is made up.
inline std::string FramePart(FrameHeader header, std::string_view meta = {},
                             std::uint32_t data_bytes = 0) {
  header.data_bytes = data_bytes;
  return Pack(header).append(meta);
}

inline void SendPart(ScriptedPeer& peer, const Buffer& part) {
  Bytes rest = part.bytes();
  const auto header = Take<FrameHeader>(rest);
  peer.SendFrame(header, rest, Buffer::Zeroed(header.data_bytes % (64 * kKiB)));
}

}  // namespace ark::fuzz
