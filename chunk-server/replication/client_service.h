#pragma once

#include <unordered_map>

#include "chunk-server/replication/primary.h"

namespace ark {

// Serves clients' requests, for the groups that this server leads.
class ClientService {
 public:
  ClientService(Context& context, Primary& primary) : context_(context), primary_(primary) {}

  Task<Result<Frame>> Serve(Frame request, std::uint64_t session);
  // Forgets the sessions of volumes that are gone.
  void Prune();

 private:
  // A request for blocks that has been admitted to its group's term.
  struct Request {
    Frame frame;
    std::uint64_t session = 0;
    ShardKey key{};
    BlockRange blocks{};
    std::shared_ptr<Term> term{};
  };

  Status CheckVolume(const FrameHeader& header) const;
  Status CheckWriter(const FrameHeader& header, std::uint64_t session);
  Status Route(Request& request);
  Task<Result<Frame>> Read(Request& request);
  Task<Status> Change(Request& request);
  Task<Result<Blocks>> Merge(Request& request);
  Task<Result<Blocks>> OnlyAbsent(Request& request);
  Task<Result<Frame>> Survey(const Frame& request);
  Task<Result<Blocks>> ReadIntact(Request& request, BlockRange range);

  Context& context_;
  Primary& primary_;
  // The newest session in which each volume's writer has sent a change. A restart may forget it,
  // since requests from before then carry an old group epoch.
  std::unordered_map<VolumeId, std::pair<WriterEpoch, std::uint64_t>> sessions_;
};

}  // namespace ark
