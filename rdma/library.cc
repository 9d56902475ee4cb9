#include "rdma/library.h"

#include <dlfcn.h>

namespace ark::rdma {
namespace {

Result<Library> Load() {
  void* verbs = dlopen("libibverbs.so.1", RTLD_NOW);
  void* manager = dlopen("librdmacm.so.1", RTLD_NOW);
  bool complete = verbs != nullptr && manager != nullptr;
  const auto find = [&complete]<typename Function>(void* from, const char* name, Function& found) {
    if (complete) found = reinterpret_cast<Function>(dlsym(from, name));
    complete = found != nullptr;
  };
  Library library{};
  find(verbs, "ibv_ack_cq_events", library.ack_cq_events);
  find(verbs, "ibv_create_comp_channel", library.create_comp_channel);
  find(verbs, "ibv_create_cq", library.create_cq);
  find(verbs, "ibv_dereg_mr", library.dereg_mr);
  find(verbs, "ibv_destroy_comp_channel", library.destroy_comp_channel);
  find(verbs, "ibv_destroy_cq", library.destroy_cq);
  find(verbs, "ibv_get_cq_event", library.get_cq_event);
  find(verbs, "ibv_reg_mr", library.reg_mr);
  find(verbs, "ibv_wc_status_str", library.wc_status_str);
  find(manager, "rdma_accept", library.accept);
  find(manager, "rdma_ack_cm_event", library.ack_cm_event);
  find(manager, "rdma_bind_addr", library.bind_addr);
  find(manager, "rdma_connect", library.connect);
  find(manager, "rdma_create_event_channel", library.create_event_channel);
  find(manager, "rdma_create_id", library.create_id);
  find(manager, "rdma_create_qp", library.create_qp);
  find(manager, "rdma_destroy_event_channel", library.destroy_event_channel);
  find(manager, "rdma_destroy_id", library.destroy_id);
  find(manager, "rdma_destroy_qp", library.destroy_qp);
  find(manager, "rdma_event_str", library.event_str);
  find(manager, "rdma_get_cm_event", library.get_cm_event);
  find(manager, "rdma_get_src_port", library.get_src_port);
  find(manager, "rdma_listen", library.listen);
  find(manager, "rdma_reject", library.reject);
  find(manager, "rdma_resolve_addr", library.resolve_addr);
  find(manager, "rdma_resolve_route", library.resolve_route);
  find(manager, "rdma_set_option", library.set_option);
  if (complete) return library;
  return Error(ErrorCode::kUnsupported, "librdmacm1 and ibverbs-providers are not installed");
}

const Result<Library>& Loaded() {
  static const Result<Library> loaded = Load();
  return loaded;
}

}  // namespace

Status LoadLibrary() { return Loaded() ? Status() : Loaded().error(); }

const Library& Lib() { return *Loaded(); }

}  // namespace ark::rdma
