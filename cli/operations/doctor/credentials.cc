#include <sys/stat.h>

#include <filesystem>
#include <map>

#include "base/text/times.h"
#include "cli/operations/doctor/checks.h"
#include "proto/control/access_client.h"
#include "proto/control/enrolment.h"

namespace ark::doctor {
namespace {

constexpr Duration kCallLimit = 2s;
constexpr Duration kNotice = std::chrono::days(14);

Finding JudgeExpiry(const std::string& subject, const apb::Record& record, WallTime expires) {
  const Duration left = expires - SystemClock().WallNow();
  const Duration period(record.renew_every_ns());
  if (left < Duration() && IsUnused(record)) {
    return {"credentials", subject, Verdict::kWarning,
            "it expired unused at " + FormatTime(expires),
            "join again with a new token before this host gets a device or a store"};
  }
  if (left < Duration()) {
    return {"credentials", subject, Verdict::kFailed, "it expired at " + FormatTime(expires),
            "join again with a new token, issue another, or revoke it if its holder is gone"};
  }
  // One that renews never has less than two periods left.
  const bool soon = left < (period > Duration() ? std::min(period, kNotice) : kNotice);
  return {
      "credentials", subject, soon ? Verdict::kWarning : Verdict::kOk,
      "it expires at " + FormatTime(expires),
      soon ? "let its holder reach a manager, run 'ark credential refresh', or issue another" : ""};
}

}  // namespace

void CheckCredentials(const std::string& ark_dir, Findings& findings) {
  std::error_code ignored;
  for (const auto& folder :
       std::filesystem::directory_iterator(ark_dir + "/credentials", ignored)) {
    const std::string path = folder.path() / "credential.pem";
    const std::string subject = folder.path().filename();
    struct stat facts{};
    if (stat(path.c_str(), &facts) != 0) continue;
    const Result<Credential> credential = ReadCredential(path);
    if (!credential) {
      findings.push_back({"credentials", subject, Verdict::kFailed, credential.error().message(),
                          "join again with a new token"});
    } else if ((facts.st_mode & S_IRWXO) != 0) {
      findings.push_back({"credentials", subject, Verdict::kWarning, "its mode admits every user",
                          "run 'chmod o= " + path + "'"});
    } else {
      findings.push_back(
          JudgeExpiry(subject, credential->body.record(), credential->identity.expires));
    }
  }
  if (OwnCredential() == nullptr) return;
  // The other holders', which only matter if they are about to stop a daemon.
  const auto registry = ManagerClient(ark_dir).Call(access_rpc::kList, {}, kCallLimit);
  if (!registry) return;
  std::map<std::string, apb::Record> latest;
  for (const apb::Record& record : registry->records()) {
    const auto role = static_cast<Role>(record.role());
    if (record.revoked() || Overlap(role, Role::kJoiner | Role::kAdministrator | Role::kReadOnly)) {
      continue;
    }
    apb::Record& known = latest[HolderOf(record)];
    if (record.expires_ns() > known.expires_ns()) known = record;
  }
  for (const auto& [holder, record] : latest) {
    if (IsUnused(record)) continue;
    Finding finding = JudgeExpiry(holder, record, WallTime(Duration(record.expires_ns())));
    if (finding.verdict != Verdict::kOk) findings.push_back(std::move(finding));
  }
}

}  // namespace ark::doctor
