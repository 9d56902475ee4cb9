#pragma once

// libibverbs and librdmacm. They are loaded at first use, so that a host without RDMA needs
// neither. The calls of the data path are inline in their headers, and need no entry here.

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <memory>

#include "base/result.h"

namespace ark::rdma {

struct Library {
  decltype(&ibv_ack_cq_events) ack_cq_events;
  decltype(&ibv_create_comp_channel) create_comp_channel;
  decltype(&ibv_create_cq) create_cq;
  decltype(&ibv_dereg_mr) dereg_mr;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&ibv_destroy_cq) destroy_cq;
  decltype(&ibv_get_cq_event) get_cq_event;
  decltype(&ibv_reg_mr) reg_mr;
  decltype(&ibv_wc_status_str) wc_status_str;

  decltype(&rdma_accept) accept;
  decltype(&rdma_ack_cm_event) ack_cm_event;
  decltype(&rdma_bind_addr) bind_addr;
  decltype(&rdma_connect) connect;
  decltype(&rdma_create_event_channel) create_event_channel;
  decltype(&rdma_create_id) create_id;
  decltype(&rdma_create_qp) create_qp;
  decltype(&rdma_destroy_event_channel) destroy_event_channel;
  decltype(&rdma_destroy_id) destroy_id;
  decltype(&rdma_destroy_qp) destroy_qp;
  decltype(&rdma_event_str) event_str;
  decltype(&rdma_get_cm_event) get_cm_event;
  decltype(&rdma_get_src_port) get_src_port;
  decltype(&rdma_listen) listen;
  decltype(&rdma_reject) reject;
  decltype(&rdma_resolve_addr) resolve_addr;
  decltype(&rdma_resolve_route) resolve_route;
  decltype(&rdma_set_option) set_option;
};

// Safe on any thread.
Status LoadLibrary();
// Requires that it was loaded.
const Library& Lib();

// For std::unique_ptr.
struct Destroy {
  void operator()(ibv_comp_channel* channel) const { Lib().destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const { Lib().destroy_cq(queue); }
  void operator()(ibv_mr* region) const { Lib().dereg_mr(region); }
  void operator()(rdma_cm_id* id) const { Lib().destroy_id(id); }
  void operator()(rdma_event_channel* channel) const { Lib().destroy_event_channel(channel); }
};
template <typename T>
using Owned = std::unique_ptr<T, Destroy>;

}  // namespace ark::rdma
