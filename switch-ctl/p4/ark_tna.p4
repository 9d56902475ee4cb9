// The pipeline for Tofino.

#include <core.p4>
#include <tna.p4>

#include "headers.p4"

#define DIRECT_COUNTER(name) DirectCounter<bit<64>>(CounterType_t.PACKETS_AND_BYTES) name

control FlowHash(in hashed_t fields, out bit<32> flow_hash) {
    Hash<bit<32>>(HashAlgorithm_t.CRC32) crc;
    apply {
        flow_hash = crc.get({fields.tenant, fields.source, fields.destination, fields.source_port,
                          fields.destination_port});
    }
}

#include "pipeline.p4"

struct nothing_t {}

parser Parse(packet_in packet, out headers_t hdr, out nothing_t meta,
             out ingress_intrinsic_metadata_t intrinsic) {
    Headers() headers;
    state start {
        packet.extract(intrinsic);
        packet.advance(PORT_METADATA_SIZE);
        headers.apply(packet, hdr);
        transition accept;
    }
}

control Ingress(inout headers_t hdr, inout nothing_t meta,
                in ingress_intrinsic_metadata_t intrinsic,
                in ingress_intrinsic_metadata_from_parser_t parsed,
                inout ingress_intrinsic_metadata_for_deparser_t deparser,
                inout ingress_intrinsic_metadata_for_tm_t manager) {
    Steer() steer;
    apply {
        bool send;
        steer.apply(hdr, intrinsic.ingress_port, manager.ucast_egress_port, send);
        manager.bypass_egress = 1;
        if (!send || parsed.parser_err != 0) {
            deparser.drop_ctl = 1;
        }
    }
}

control Deparse(packet_out packet, inout headers_t hdr, in nothing_t meta,
                in ingress_intrinsic_metadata_for_deparser_t deparser) {
    apply {
        packet.emit(hdr);
    }
}

// Every packet bypasses these three.
parser EgressParse(packet_in packet, out nothing_t hdr, out nothing_t meta,
                   out egress_intrinsic_metadata_t intrinsic) {
    state start {
        packet.extract(intrinsic);
        transition accept;
    }
}

control Egress(inout nothing_t hdr, inout nothing_t meta, in egress_intrinsic_metadata_t intrinsic,
               in egress_intrinsic_metadata_from_parser_t parsed,
               inout egress_intrinsic_metadata_for_deparser_t deparser,
               inout egress_intrinsic_metadata_for_output_port_t port) {
    apply {}
}

control EgressDeparse(packet_out packet, inout nothing_t hdr, in nothing_t meta,
                      in egress_intrinsic_metadata_for_deparser_t deparser) {
    apply {}
}

Pipeline(Parse(), Ingress(), Deparse(), EgressParse(), Egress(), EgressDeparse()) pipe;
Switch(pipe) main;
