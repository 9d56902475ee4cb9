// What the pipeline reads from a packet, and how. Shared by both architectures.

const bit<16> ETHERTYPE_IPV4 = 0x0800;
const bit<16> ETHERTYPE_ARP = 0x0806;
const bit<16> ETHERTYPE_BRIDGING = 0x6558;
const bit<8> PROTOCOL_TCP = 6;
const bit<8> PROTOCOL_UDP = 17;
const bit<8> PROTOCOL_GRE = 47;
const bit<16> PORT_BGP = 179;
const bit<16> PORT_VXLAN = 4789;
// GRE's first word, with a key and with no checksum, no sequence number and version 0.
const bit<16> GRE_KEY_ONLY = 0x2000;

header ethernet_h {
    bit<48> destination;
    bit<48> source;
    bit<16> type;
}

header arp_h {
    bit<64> kinds_and_operation;
    bit<48> sender_mac;
    bit<32> sender;
    bit<48> target_mac;
    bit<32> target;
}

header ipv4_h {
    bit<4> version;
    bit<4> words;
    bit<8> service_class;
    bit<16> length;
    bit<16> identification;
    bit<2> flags;
    // The "more fragments" flag and the offset: zero in a whole packet.
    bit<14> fragment;
    bit<8> ttl;
    bit<8> protocol;
    bit<16> checksum;
    bit<32> source;
    bit<32> destination;
}

// How both TCP and UDP begin.
header ports_h {
    bit<16> source;
    bit<16> destination;
}

// The rest of the UDP header, and VXLAN's.
header vxlan_h {
    bit<32> udp_length_and_checksum;
    bit<32> flags;
    bit<24> vni;
    bit<8> reserved;
}

header gre_h {
    bit<16> flags;
    bit<16> type;
}

header gre_key_h {
    bit<32> key;
}

struct headers_t {
    ethernet_h ethernet;
    arp_h arp;
    ipv4_h ipv4;
    ports_h ports;
    vxlan_h vxlan;
    gre_h gre;
    gre_key_h gre_key;
    ethernet_h inner_ethernet;
    arp_h inner_arp;
    ipv4_h inner_ipv4;
    ports_h inner_ports;
}

// The 16 bytes whose CRC-32 picks a packet's bucket and its slot in the gray share.
struct hashed_t {
    bit<32> tenant;
    bit<32> source;
    bit<32> destination;
    bit<16> source_port;
    bit<16> destination_port;
}

// Ports are read only from whole packets, so that all fragments of one go the same way.
parser Headers(packet_in packet, out headers_t hdr) {
    state start {
        packet.extract(hdr.ethernet);
        transition select(hdr.ethernet.type) {
            ETHERTYPE_ARP: arp;
            ETHERTYPE_IPV4: ipv4;
            default: accept;
        }
    }
    state arp {
        packet.extract(hdr.arp);
        transition accept;
    }
    state ipv4 {
        packet.extract(hdr.ipv4);
        transition select(hdr.ipv4.words, hdr.ipv4.fragment, hdr.ipv4.protocol) {
            (5, 0, PROTOCOL_TCP): tcp;
            (5, 0, PROTOCOL_UDP): udp;
            (5, 0, PROTOCOL_GRE): gre;
            default: accept;
        }
    }
    state tcp {
        packet.extract(hdr.ports);
        transition accept;
    }
    state udp {
        packet.extract(hdr.ports);
        transition select(hdr.ports.destination) {
            PORT_VXLAN: vxlan;
            default: accept;
        }
    }
    state vxlan {
        packet.extract(hdr.vxlan);
        transition inner_ethernet;
    }
    state gre {
        packet.extract(hdr.gre);
        transition select(hdr.gre.flags, hdr.gre.type) {
            (GRE_KEY_ONLY, ETHERTYPE_BRIDGING): gre_key;
            (0, ETHERTYPE_BRIDGING): inner_ethernet;
            default: accept;
        }
    }
    state gre_key {
        packet.extract(hdr.gre_key);
        transition inner_ethernet;
    }
    state inner_ethernet {
        packet.extract(hdr.inner_ethernet);
        transition select(hdr.inner_ethernet.type) {
            ETHERTYPE_ARP: inner_arp;
            ETHERTYPE_IPV4: inner_ipv4;
            default: accept;
        }
    }
    state inner_arp {
        packet.extract(hdr.inner_arp);
        transition accept;
    }
    state inner_ipv4 {
        packet.extract(hdr.inner_ipv4);
        transition select(hdr.inner_ipv4.words, hdr.inner_ipv4.fragment, hdr.inner_ipv4.protocol) {
            (5, 0, PROTOCOL_TCP): inner_ports;
            (5, 0, PROTOCOL_UDP): inner_ports;
            default: accept;
        }
    }
    state inner_ports {
        packet.extract(hdr.inner_ports);
        transition accept;
    }
}
