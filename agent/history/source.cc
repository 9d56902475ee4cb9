#include "agent/history/source.h"

#include <algorithm>

namespace ark {

Source::Source(Loop& loop, WallClock& wall, FeedBudget& budget, Surroundings& surroundings,
               std::uint32_t lanes, std::function<void()> on_news)
    : loop_(loop),
      wall_(wall),
      surroundings_(surroundings),
      on_news_(std::move(on_news)),
      feed_(budget, lanes),
      reads_(loop),
      proving_(loop),
      settling_(loop) {}

void Source::Attach(WriterEpoch epoch, RingMemory ring, std::function<bool()> paused) {
  Detach(false);
  NoteEpoch(epoch);
  if (!feed_.tail() || feed_.tail()->stamp.epoch.Next() < epoch) first_ = epoch;
  intake_.emplace(loop_, wall_, feed_, epoch, std::move(ring),
                  Intake::Hooks{on_news_, std::move(paused)});
}

void Source::Wake() {
  if (intake_) intake_->Wake();
}

bool Source::Detach(bool ended) {
  if (!intake_) return false;
  const bool whole = intake_->Finish();
  intake_.reset();
  on_news_();
  if (!ended || !whole) return false;
  Place sealed = *feed_.tail();
  sealed.sealed = true;
  if (proof_ && proof_->entry == feed_.end()) sealed.time = proof_->time;
  feed_.Jump(sealed, nullptr);
  return true;
}

void Source::NoteEpoch(WriterEpoch epoch) {
  if (epoch <= newest_) return;
  newest_ = epoch;
  on_news_();
}

bool Source::follows_disk() const {
  if (intake_) return intake_->epoch() == newest_;
  return feed_.tail() && feed_.tail()->sealed && feed_.tail()->stamp.epoch == newest_;
}

Task<Result<Proof>> Source::Prove(BootTime moment) {
  Turnstile::Turn turn(proving_);
  co_await turn.Wait();
  if (proof_ && proof_->moment >= moment && (proof_->entry || !follows_disk())) co_return *proof_;

  const BootTime now = wall_.Sample();
  Proof proof{.moment = moment, .time = wall_.era().At(now)};
  if (intake_) {
    const std::optional<WallTime> time = intake_->Flush(moment);
    if (!time && intake_->failure()) co_return *intake_->failure();
    if (!time) co_return Error(ErrorCode::kBehind, "a write is still waiting to be acknowledged");
    proof.time = *time;
  }
  // The ring or the seal speaks for one epoch only, so the question about later ones comes second.
  const std::optional<Place> tail = feed_.tail();
  const bool known = intake_ || (tail && tail->sealed);
  const std::uint64_t end = feed_.end();
  ARK_CO_ASSIGN(proof.epoch, co_await surroundings_.NewestEpoch());
  NoteEpoch(proof.epoch);
  if (known && tail->stamp.epoch == proof.epoch) proof.entry = end;
  proof_ = proof;
  co_return proof;
}

Task<Status> Source::Settle() {
  Turnstile::Turn turn(settling_);
  co_await turn.Wait();
  if (follows_disk()) co_return Status();
  ARK_CO_ASSIGN(const Surroundings::Fenced fenced, co_await surroundings_.FenceDeadWriter());
  NoteEpoch(fenced.epoch);
  if (fenced.epoch < newest_ || follows_disk()) co_return Status();
  Detach(false);
  const BootTime now = wall_.Sample();
  feed_.Jump({{fenced.epoch, kLastSequence}, fenced.size, wall_.era().At(now), true},
             "the writer or the agent stopped with changes unsent");
  on_news_();
  co_return Status();
}

}  // namespace ark
