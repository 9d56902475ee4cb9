#include "base/metrics/tls_port.h"

#include <fmt/core.h>
#include <gnutls/gnutls.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "base/clock.h"
#include "base/fd.h"

namespace ark {
namespace {

// Each connection has a thread, for no longer than the limit.
constexpr int kConnectionsMax = 64;
constexpr int kConnectionsPerHostMax = 8;
constexpr Duration kConnectionLimit = 10s;
constexpr std::size_t kRequestBytesMax = 8192;
// In every certificate that may read metrics.
constexpr const char* kMemberName = "member.ark";

struct Port {
  std::string credential;
  std::function<std::string()> page;
  Fd listener;
  std::mutex mutex;
  int connections = 0;
  std::map<std::string, int> connections_of_host;
};

// Never destroyed: a scrape may be running while the process exits.
Port& ThePort() {
  static Port& port = *new Port();
  return port;
}

class Connection {
 public:
  explicit Connection(Fd socket) : socket_(std::move(socket)) {
    ARK_CHECK(gnutls_certificate_allocate_credentials(&keys_) == 0);
    ARK_CHECK(gnutls_init(&session_, GNUTLS_SERVER | GNUTLS_NONBLOCK | GNUTLS_NO_SIGNAL) == 0);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    gnutls_deinit(session_);
    gnutls_certificate_free_credentials(keys_);
  }

  void Serve(const Port& port) {
    if (!Greet(port.credential.c_str())) return;
    std::string request;
    for (std::array<char, 1024> piece{}; request.find("\r\n\r\n") == std::string::npos;) {
      const ssize_t got =
          Await([&] { return gnutls_record_recv(session_, piece.data(), piece.size()); });
      if (got <= 0 || request.size() > kRequestBytesMax) return;
      request.append(piece.data(), static_cast<std::size_t>(got));
    }
    const bool found = request.starts_with("GET /metrics ") || request.starts_with("GET /metrics?");
    const std::string body = found ? port.page() : "";
    const std::string answer = fmt::format(
        "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        found ? "200 OK" : "404 Not Found", body.size(), body);
    for (std::size_t done = 0; done < answer.size();) {
      const ssize_t sent =
          Await([&] { return gnutls_record_send(session_, &answer[done], answer.size() - done); });
      if (sent <= 0) return;
      done += static_cast<std::size_t>(sent);
    }
    Await([this] { return gnutls_bye(session_, GNUTLS_SHUT_WR); });
  }

 private:
  bool Greet(const char* path) {
    if (gnutls_certificate_set_x509_key_file(keys_, path, path, GNUTLS_X509_FMT_PEM) < 0 ||
        gnutls_certificate_set_x509_trust_file(keys_, path, GNUTLS_X509_FMT_PEM) <= 0 ||
        gnutls_certificate_set_x509_crl_file(keys_, path, GNUTLS_X509_FMT_PEM) <= 0 ||
        gnutls_priority_set_direct(session_, "NORMAL:-VERS-ALL:+VERS-TLS1.3", nullptr) < 0 ||
        gnutls_credentials_set(session_, GNUTLS_CRD_CERTIFICATE, keys_) < 0) {
      return false;
    }
    gnutls_certificate_server_set_request(session_, GNUTLS_CERT_REQUIRE);
    gnutls_session_set_verify_cert(session_, kMemberName, 0);
    gnutls_transport_set_int(session_, socket_.get());
    const ssize_t outcome = Await([this] { return gnutls_handshake(session_); });
    if (outcome < 0) gnutls_alert_send_appropriate(session_, static_cast<int>(outcome));
    return outcome == 0;
  }

  ssize_t Await(const std::function<ssize_t()>& step) {
    for (;;) {
      const auto left = static_cast<int>((deadline_ - SystemClock().Now()) / 1ms);
      if (left <= 0) return GNUTLS_E_TIMEDOUT;
      const ssize_t outcome = step();
      if (outcome != GNUTLS_E_AGAIN && outcome != GNUTLS_E_INTERRUPTED) return outcome;
      pollfd wanted{.fd = socket_.get(), .events = POLLIN};
      if (gnutls_record_get_direction(session_) != 0) wanted.events = POLLOUT;
      poll(&wanted, 1, left);
    }
  }

  const Fd socket_;
  const BootTime deadline_ = SystemClock().Now() + kConnectionLimit;
  gnutls_certificate_credentials_t keys_ = nullptr;
  gnutls_session_t session_ = nullptr;
};

// The host and the port.
std::pair<std::string, std::string> Spell(const sockaddr_storage& address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(reinterpret_cast<const sockaddr*>(&address), size, host.data(), host.size(),
              port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), port.data()};
}

[[noreturn]] void Accept(Port& port) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, nullptr);
  for (;;) {
    sockaddr_storage peer{};
    socklen_t size = sizeof(peer);
    Fd socket(accept4(port.listener.get(), reinterpret_cast<sockaddr*>(&peer), &size,
                      SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.valid()) {
      std::this_thread::sleep_for(100ms);
      continue;
    }
    const std::string host = Spell(peer, size).first;
    const std::scoped_lock lock(port.mutex);
    if (port.connections >= kConnectionsMax) continue;
    if (port.connections_of_host[host] >= kConnectionsPerHostMax) continue;
    ++port.connections;
    ++port.connections_of_host[host];
    std::thread([&port, host, own = std::move(socket)]() mutable {
      Connection(std::move(own)).Serve(port);
      const std::scoped_lock relock(port.mutex);
      --port.connections;
      if (--port.connections_of_host[host] == 0) port.connections_of_host.erase(host);
    }).detach();
  }
}

}  // namespace

void SetMetricsCredential(std::string path) { ThePort().credential = std::move(path); }

Result<std::string> ServeOverTls(const std::string& address, std::function<std::string()> page) {
  Port& port = ThePort();
  if (access(port.credential.c_str(), R_OK) != 0) {
    return Error(
        ErrorCode::kInvalid,
        fmt::format("cannot listen on {}: this host has no credentials with which to check "
                    "its callers; use loopback, or run 'ark node join' first",
                    address));
  }
  const std::size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), address.substr(colon + 1).c_str(), &hints, &found) != 0) {
    return Error(ErrorCode::kInvalid, address + " is not a numeric HOST:PORT");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owned(found, freeaddrinfo);
  port.listener = Fd(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int fd = port.listener.get();
  const int on = 1;
  sockaddr_storage own{};
  socklen_t size = sizeof(own);
  if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(fd, found->ai_addr, found->ai_addrlen) != 0 || listen(fd, kConnectionsMax) != 0 ||
      getsockname(fd, reinterpret_cast<sockaddr*>(&own), &size) != 0) {
    return Error::FromErrno(errno, "listening on " + address);
  }
  port.page = std::move(page);
  std::thread(Accept, std::ref(port)).detach();
  return address.substr(0, colon + 1) + Spell(own, size).second;
}

}  // namespace ark
