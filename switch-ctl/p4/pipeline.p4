// Steers the packets for a virtual IP to stable or gray servers, and routes the rest.
// docs/switch.md describes it; switch-ctl/runtime/tables.h is its mirror in C++.
//
// An architecture file defines, before including this:
//   DIRECT_COUNTER(name)   declares a counter of packets and bytes for each entry of a table
//   FlowHash               a control that gives the CRC-32 of a hashed_t

// An ordinary port whose other end is a network interface of the switch's own Linux.
#ifndef CPU_PORT
#define CPU_PORT 64
#endif

control Steer(inout headers_t hdr, in bit<9> in_port, out bit<9> out_port, out bool send) {
    // The innermost packet. Whatever it lacks is zero.
    bit<32> tenant = 0;
    bit<32> source = 0;
    bit<32> destination = 0;
    bit<16> source_port = 0;
    bit<16> destination_port = 0;
    bit<8> protocol = 0;

    hashed_t hashed = {0, 0, 0, 0, 0};
    bit<32> flow_hash = 0;
    bit<16> share_left = 0;
    bit<32> routed_address = 0;
    // Zero names no group and no next hop, so a packet that finds none is dropped.
    bit<8> service_id = 0;
    bit<16> group_id = 0;
    bit<16> share_group_id = 0;
    bit<16> next_hop_id = 0;

    DIRECT_COUNTER(vip_counter);
    DIRECT_COUNTER(next_hop_counter);

    // Stratum cannot change a hash's fields at run time, so masks choose among them.
    @id(1) @name(".serve")
    action serve(bit<8> service, bit<32> tenant_mask, bit<32> source_mask,
                 bit<32> destination_mask, bit<16> port_mask) {
        service_id = service;
        hashed.tenant = tenant & tenant_mask;
        hashed.source = source & source_mask;
        hashed.destination = destination & destination_mask;
        hashed.source_port = source_port & port_mask;
        hashed.destination_port = destination_port & port_mask;
        vip_counter.count();
    }

    @id(2) @name(".set_group")
    action set_group(bit<16> group) {
        group_id = group;
    }

    // A Tofino cannot compare two fields for order, but it can subtract them.
    @id(3) @name(".set_share")
    action set_share(bit<16> group, bit<16> slots) {
        share_group_id = group;
        share_left = slots |-| (bit<16>) flow_hash[25:16];
    }

    @id(4) @name(".set_next_hop")
    action set_next_hop(bit<16> next_hop) {
        next_hop_id = next_hop;
    }

    @id(5) @name(".forward")
    action forward(bit<9> port, bit<48> source_mac, bit<48> destination_mac) {
        out_port = port;
        send = true;
        hdr.ethernet.source = source_mac;
        hdr.ethernet.destination = destination_mac;
        next_hop_counter.count();
    }

    @id(1) @name(".vip")
    table vip {
        key = { hdr.ipv4.destination: exact @name("address"); }
        actions = { serve; @defaultonly NoAction; }
        const default_action = NoAction;
        counters = vip_counter;
        size = 256;
    }

    @id(2) @name(".gray_flow")
    table gray_flow {
        key = {
            service_id: exact @name("service");
            tenant: exact @name("tenant");
            source: exact @name("source");
            destination: exact @name("destination");
            source_port: exact @name("source_port");
            destination_port: exact @name("destination_port");
        }
        actions = { set_group; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 16384;
    }

    @id(3) @name(".gray_source")
    table gray_source {
        key = {
            service_id: exact @name("service");
            tenant: exact @name("tenant");
            source: lpm @name("address");
        }
        actions = { set_group; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 8192;
    }

    @id(4) @name(".gray_destination")
    table gray_destination {
        key = {
            service_id: exact @name("service");
            tenant: exact @name("tenant");
            destination: lpm @name("address");
        }
        actions = { set_group; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 8192;
    }

    @id(5) @name(".gray_tenant")
    table gray_tenant {
        key = {
            service_id: exact @name("service");
            tenant: exact @name("tenant");
        }
        actions = { set_group; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 131072;
    }

    @id(6) @name(".gray_share")
    table gray_share {
        key = { service_id: exact @name("service"); }
        actions = { set_share; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 256;
    }

    @id(7) @name(".shard")
    table shard {
        key = {
            service_id: exact @name("service");
            tenant[5:0]: exact @name("shard");
        }
        actions = { set_group; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 16384;
    }

    @id(8) @name(".bucket")
    table bucket {
        key = {
            group_id: exact @name("group");
            flow_hash[7:0]: exact @name("bucket");
        }
        actions = { set_next_hop; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 65536;
    }

    @id(9) @name(".route")
    table route {
        key = { routed_address: lpm @name("address"); }
        actions = { set_next_hop; @defaultonly NoAction; }
        const default_action = NoAction;
        size = 4096;
    }

    @id(10) @name(".next_hop")
    table next_hop {
        key = { next_hop_id: exact @name("next_hop"); }
        actions = { forward; @defaultonly NoAction; }
        const default_action = NoAction;
        counters = next_hop_counter;
        size = 4096;
    }

    apply {
        out_port = CPU_PORT;
        send = false;

        if (hdr.vxlan.isValid()) {
            tenant = (bit<32>) hdr.vxlan.vni;
        } else if (hdr.gre_key.isValid()) {
            tenant = hdr.gre_key.key;
        }
        if (hdr.inner_ipv4.isValid()) {
            source = hdr.inner_ipv4.source;
            destination = hdr.inner_ipv4.destination;
            if (hdr.inner_ports.isValid()) {
                protocol = hdr.inner_ipv4.protocol;
                source_port = hdr.inner_ports.source;
                destination_port = hdr.inner_ports.destination;
            }
        } else if (hdr.inner_arp.isValid()) {
            // A guest's ARP must reach the server that has the guest's other packets.
            source = hdr.inner_arp.sender;
            destination = hdr.inner_arp.target;
        } else if (hdr.ipv4.isValid() && !hdr.inner_ethernet.isValid()) {
            source = hdr.ipv4.source;
            destination = hdr.ipv4.destination;
            if (hdr.ports.isValid()) {
                protocol = hdr.ipv4.protocol;
                source_port = hdr.ports.source;
                destination_port = hdr.ports.destination;
            }
        }

        bool routed = false;
        if (hdr.arp.isValid()) {
            // The CPU's own ARP follows the route to its target, so nothing is ever flooded.
            routed_address = hdr.arp.target;
            routed = in_port == CPU_PORT;
            send = !routed;
        } else if (hdr.ipv4.isValid()) {
            routed_address = hdr.ipv4.destination;
            if (vip.apply().hit) {
                FlowHash.apply(hashed, flow_hash);
                gray_share.apply();
                // From the widest rule to the narrowest, each overriding those before it.
                shard.apply();
                if (share_left != 0) {
                    group_id = share_group_id;
                }
                gray_tenant.apply();
                gray_destination.apply();
                gray_source.apply();
                if (protocol == PROTOCOL_TCP) {
                    gray_flow.apply();
                }
                bucket.apply();
            } else if (in_port != CPU_PORT && hdr.ipv4.protocol == PROTOCOL_TCP &&
                       (source_port == PORT_BGP || destination_port == PORT_BGP)) {
                send = true;
            } else {
                routed = true;
            }
        }
        if (routed) {
            route.apply();
        }

        // Two switches that name each other as gray must not keep a packet for ever. To and from
        // the CPU is no hop: BGP peers send with a TTL of 1.
        if (next_hop.apply().hit) {
            if (hdr.ipv4.isValid() && in_port != CPU_PORT && out_port != CPU_PORT) {
                if (hdr.ipv4.ttl <= 1) {
                    send = false;
                }
                hdr.ipv4.ttl = hdr.ipv4.ttl - 1;
                // Adjusted, not computed: options are not parsed, and a bad sum must stay bad.
                if (hdr.ipv4.checksum >= 0xfeff) {
                    hdr.ipv4.checksum = hdr.ipv4.checksum + 0x0101;
                } else {
                    hdr.ipv4.checksum = hdr.ipv4.checksum + 0x0100;
                }
            }
        }
    }
}
