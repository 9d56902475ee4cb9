#include "proto/control/daemon_security.h"

#include "base/metrics/metrics.h"
#include "base/metrics/tls_port.h"
#include "proto/control/audit_log.h"
#include "proto/control/credential.h"
#include "proto/control/credential_keeper.h"

namespace ark {
namespace {

void Collect(Scrape& scrape) {
  const auto own = OwnCredential();
  if (own == nullptr) return;
  const MetricLabels labels{{"holder", own->identity.name}};
  scrape.Gauge("ark_certificate_expiry_timestamp_seconds", "When the daemon's certificate expires.",
               own->identity.expires.time_since_epoch(), labels);
}

}  // namespace

Status SecureDaemon(const std::string& ark_dir, Role role, const std::vector<std::string>& managers,
                    const std::string& audit_folder) {
  SetAuditFolder(audit_folder);
  ARK_TRY(KeepCredential(ark_dir, role, managers));
  SetMetricsCredential(OwnCredentialPath());
  // Never destroyed: a scrape may be running while the process exits.
  [[maybe_unused]] static const auto& source = *new MetricsSource(Collect);
  return {};
}

}  // namespace ark
