// What a rank says of itself at the rendezvous, and how the others read that.
#pragma once

#include "hcomm/bootstrap/peer_table.h"
#include "hcomm/bootstrap/rendezvous.pb.h"
#include "hcomm/config/settings.h"

namespace hcclx::bootstrap {

// Without its device, server and listeners. `from_ip` is the address from which it calls the
// server.
wire::Member DescribeProcess(const config::Settings& settings, const std::string& from_ip);

// `server_ip` is the address through which this rank reached the server.
transport::Endpoint EndpointOf(const wire::Member& member, const std::string& server_ip);

// All but the secret.
PeerTable ReadPeerTable(const wire::PeerTable& heard, uint32_t rank, const std::string& server_ip);

}  // namespace hcclx::bootstrap
